//! Opens a lane as the socket of one quinn endpoint.

use std::{io, sync::Arc};

use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, VarInt};
use tokio::{sync::watch, task::JoinHandle};

use super::{
    adapter::{Adapter, Properties, keep_flushing},
    buffers::ReceiveBuffers,
    busy_poll::keep_polling,
};
use crate::{
    error::{During, Error},
    stack::{
        endpoints::Engine,
        socket::{OnReceive, Socket},
    },
};

impl Socket {
    /// Returns the arguments for [`quinn::Endpoint::new_with_abstract_socket`]. The configuration
    /// may be changed, except for its connection ID generator and its reset key.
    ///
    /// On a current-thread runtime, the socket must be polled and dropped on the calling thread.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has I/O and time enabled.
    pub fn open(self) -> Result<(Arc<dyn AsyncUdpSocket>, EndpointConfig), Error> {
        start(self, |_| {}).map(|open| (open.socket, open.config))
    }
}

struct OpenSocket {
    socket: Arc<dyn AsyncUdpSocket>,
    config: EndpointConfig,
    /// Ends before the socket only if something is badly wrong.
    flush_task: JoinHandle<io::Result<()>>,
}

fn start(socket: Socket, on_receive: OnReceive) -> Result<OpenSocket, Error> {
    let open = socket.open_lane()?;
    let buffers = if open.whole_batches {
        ReceiveBuffers::for_whole_batches()
    } else {
        ReceiveBuffers::for_single_datagrams()
    };
    let properties = Properties {
        local_addr: open.local_addr,
        max_transmit_segments: open.max_transmit_segments,
        max_receive_segments: buffers.max_segments(),
        may_fragment: open.may_fragment,
    };
    let (traffic, heard) = open.busy_poll.map(|_| watch::channel(())).unzip();
    let socket = Arc::new(Adapter::new(
        open.lane, buffers, on_receive, traffic, properties,
    ));
    if let Some((heard, window)) = heard.zip(open.busy_poll) {
        tokio::spawn(keep_polling(Arc::downgrade(&socket), heard, window));
    }
    let flush_task = tokio::spawn(keep_flushing(Arc::downgrade(&socket)));
    Ok(OpenSocket {
        socket,
        config: open.config,
        flush_task,
    })
}

impl Engine for Endpoint {
    fn open(
        socket: Socket,
        config: Option<ServerConfig>,
        on_receive: OnReceive,
    ) -> Result<(Self, JoinHandle<io::Result<()>>), Error> {
        let (open, runtime) = (start(socket, on_receive)?, Arc::new(TokioRuntime));
        let endpoint = Self::new_with_abstract_socket(open.config, config, open.socket, runtime);
        Ok((endpoint.during("create an endpoint")?, open.flush_task))
    }

    fn set_server_config(&self, config: Option<ServerConfig>) {
        self.set_server_config(config);
    }

    fn close(&self, code: VarInt, reason: &[u8]) {
        self.close(code, reason);
    }

    fn wait_idle(&self) -> impl Future<Output = ()> {
        self.wait_idle()
    }
}
