//! Makes one connection wait after its send was refused.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use tokio::time::{Sleep, sleep};

use super::{lane::SharedLane, parked::Registration};
use crate::{lane::sender::Refusal, sync::lock};

#[derive(Debug, Default)]
pub(crate) struct Wait {
    registration: Registration,
    pause: Option<Pin<Box<Sleep>>>,
}

impl Wait {
    /// Ready if the send is worth trying again at once. Otherwise `cx` is woken when it is.
    pub(crate) fn after(
        &mut self,
        refusal: Refusal,
        lane: &SharedLane,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        match refusal {
            Refusal::Full => match lock(&lane.core.state).as_mut() {
                Some(state) if state.lane.is_blocked() => {
                    state.parked.park(&mut self.registration, cx.waker());
                    Poll::Pending
                }
                // A flush has made room since.
                _ => Poll::Ready(()),
            },
            Refusal::OverRate(time) => {
                let _timers = lane.runtime.enter();
                self.pause = Some(Box::pin(sleep(time)));
                self.poll_pause(cx)
            }
        }
    }

    /// Ready unless the peer is still over its rate.
    pub(crate) fn poll_pause(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(pause) = &mut self.pause {
            std::task::ready!(pause.as_mut().poll(cx));
            self.pause = None;
        }
        Poll::Ready(())
    }
}
