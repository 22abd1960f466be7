// SPDX-License-Identifier: MIT OR Apache-2.0
/* All programs in one object, so that they share their maps. */

#include "filter.h"
#include "reuseport.h"
#include "tail_call.h"
#include "xdp.h"

/* No helper in use is reserved for GPL programs. */
char LICENSE[] SEC("license") = "MIT OR Apache-2.0";
