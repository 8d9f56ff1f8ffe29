//! Connected endpoints: listening, calling, and the connection that comes of it.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use fabric_core::{self as raw, Address, BindFlags, Context, Error, ErrorKind, Event, Fault, Info, Result};

use crate::news::News;
use crate::wording::{Called, timed_out};
use crate::{DisabledEndpoint, Domain, Endpoint, Peer};

/// Takes calls. Its hints must have asked for [`connected`](crate::Hints::connected) endpoints.
///
/// ```
/// use rfabric::{Domain, Hints};
/// let second = std::time::Duration::from_secs(5);
///
/// let domain = Domain::open(&Hints::new().connected().bind("127.0.0.1", None))?;
/// let listener = domain.listen()?;
/// let calling = domain.connect(&listener.address()?, b"it's me")?;
/// let server = listener.wait_caller(second)?.accept(b"come in")?.wait(second)?;
/// let client = calling.wait(second)?;
///
/// client.send(client.peer(), client.buffer_from(b"hello")?).wait(second)?;
/// assert_eq!(&server.receive(server.buffer(64)?).wait(second)?.buffer[..], b"hello");
/// # Ok::<(), rfabric::Error>(())
/// ```
pub struct Listener {
    raw: raw::Listener,
    news: Arc<News>,
    domain: Domain,
}

/// Someone who waits for a [`Listener`]'s answer. Dropping it rejects the call.
#[derive(Debug)]
pub struct Caller {
    request: raw::ConnectionRequest,
    data: Vec<u8>,
    domain: Domain,
}

/// A connection that is being made: [`wait`](Self::wait) for it or await it. Dropping it hangs up.
#[must_use = "dropping it gives the connection up"]
pub struct Connecting {
    endpoint: DisabledEndpoint,
    queue: raw::CompletionQueue,
    news: Arc<News>,
    /// The other end's, where that is known from the start.
    address: Option<Address>,
}

/// An [`Endpoint`] that has one [`peer`](Self::peer). It ends with the last handle to its endpoint.
#[derive(Clone)]
pub struct Connection {
    endpoint: Endpoint,
    news: Arc<News>,
    peer: Peer,
    greeting: Vec<u8>,
}

/// Why there is no connection. `?` turns it into its [`Error`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused {
    /// What went wrong.
    pub error: Error,
    /// What the listener sent along with its rejection.
    pub data: Vec<u8>,
}

impl Domain {
    /// Starts to take calls, at the address that the hints [bound](crate::Hints::bind).
    pub fn listen(&self) -> Result<Listener> {
        let listen = || {
            let fabric = self.pool.domain.fabric();
            let (raw, news) = (fabric.open_listener(self.info())?, News::open(fabric)?);
            raw.bind_event_queue(&news.subject, Context::default())?;
            raw.listen().map(|()| Listener { raw, news, domain: self.clone() })
        };
        listen().called("listen")
    }

    /// Calls the listener at `address`, and sends `data` along: up to 1,024 bytes with rfabric's providers.
    pub fn connect(&self, address: &Address, data: &[u8]) -> Result<Connecting> {
        self.endpoint()?.connect(address, data)
    }
}

impl DisabledEndpoint {
    /// As [`Domain::connect`], from this endpoint.
    pub fn connect(self, address: &Address, data: &[u8]) -> Result<Connecting> {
        let calling = self.greet(Some(address.clone()), |raw| raw.connect(Some(address), data));
        calling.map_err(|error| error.during("", format_args!("to {address}"))).called("connect")
    }

    fn greet(self, address: Option<Address>, greet: impl FnOnce(&raw::Endpoint) -> Result<()>) -> Result<Connecting> {
        let (queue, news) = (self.domain.open_queue()?, News::open(self.raw.domain().fabric())?);
        self.raw.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV)?;
        self.raw.bind_event_queue(&news.subject, BindFlags::empty(), Context::default())?;
        greet(&self.raw).map(|()| Connecting { endpoint: self, queue, news, address })
    }
}

impl Listener {
    /// The name that callers reach it by.
    pub fn address(&self) -> Result<Address> {
        self.raw.address().called("address")
    }

    /// Waits for the next caller. The error is [`ErrorKind::TimedOut`] if there is none in time;
    /// `None` waits for ever.
    pub fn wait_caller(&self, timeout: impl Into<Option<Duration>>) -> Result<Caller> {
        let timeout = timeout.into();
        let late = || timed_out("wait_caller", &self.raw, timeout.unwrap_or_default());
        self.caller(self.news.wait(true, timeout).ok_or_else(late)?).called("wait_caller")
    }

    /// The next caller, as a future. Dropping it loses nothing.
    pub async fn next_caller(&self) -> Result<Caller> {
        self.caller(self.news.next(true).await).called("next_caller")
    }

    fn caller(&self, event: Result<Event, Refused>) -> Result<Caller> {
        match event? {
            Event::Requested { request, data, .. } => Ok(Caller { request, data, domain: self.domain.clone() }),
            other => Err(Fault::new(ErrorKind::Other, format!("a listener was told of {other:?}")).into()),
        }
    }
}

impl Caller {
    /// Its address, if the provider tells.
    pub fn address(&self) -> Option<&Address> {
        self.request.info().destination.as_ref()
    }

    /// What it sent along.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// Grants the connection. The caller finds `data` in [`Connection::greeting`].
    pub fn accept(self, data: &[u8]) -> Result<Connecting> {
        let info = Info { domain: self.domain.info().domain.clone(), ..self.request.info().clone() };
        let raw = self.domain.pool.domain.open_from_request(&info, &self.request).called("accept")?;
        DisabledEndpoint { raw, domain: self.domain }.greet(info.destination, |raw| raw.accept(data)).called("accept")
    }

    /// Refuses it. The caller finds `data` in [`Refused::data`].
    pub fn reject(self, data: &[u8]) -> Result<()> {
        self.request.reject(data).called("reject")
    }
}

impl Connecting {
    /// Waits for the connection, and gives it up at the timeout; `None` waits for ever.
    pub fn wait(self, timeout: impl Into<Option<Duration>>) -> Result<Connection, Refused> {
        let timeout = timeout.into();
        let Some(event) = self.news.wait(true, timeout) else {
            let whom = self.address.map_or("a caller".to_owned(), |address| address.to_string());
            return Err(timed_out("connect", format_args!("to {whom}"), timeout.unwrap_or_default()).into());
        };
        self.conclude(event)
    }

    fn conclude(self, event: Result<Event, Refused>) -> Result<Connection, Refused> {
        let conclude = || {
            let Event::Connected { data: greeting, .. } = event? else {
                return Err(Error::from(Fault::new(ErrorKind::ConnectionAborted, "the peer has hung up")).into());
            };
            let address = self.address.map_or_else(|| self.endpoint.raw.peer(), Ok)?;
            let endpoint = self.endpoint.into_enabled(self.queue, None, Some((address, self.news.clone())))?;
            let peer = endpoint.0.shared.link.as_ref().expect("it has just been given one").peer;
            Ok(Connection { endpoint, news: self.news, peer, greeting })
        };
        conclude().map_err(|Refused { error, data }| Refused { error: error.called("connect"), data })
    }
}

impl IntoFuture for Connecting {
    type Output = Result<Connection, Refused>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let event = self.news.next(true).await;
            self.conclude(event)
        })
    }
}

impl Connection {
    /// The other end, for transfers to name.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The other end's address.
    pub fn peer_address(&self) -> Result<Address> {
        self.endpoint.0.raw.peer().called("peer_address")
    }

    /// What the listener sent along with its acceptance. It is empty on the listener's side.
    pub fn greeting(&self) -> &[u8] {
        &self.greeting
    }

    /// Ends it, for every handle and for the peer. What has not started is cancelled, and the call blocks for up to
    /// 2 s while the rest finishes. [`evict`](Endpoint::evict) and [`close`](Self::close) do not block.
    pub fn shutdown(&self) -> Result<()> {
        self.endpoint.0.raw.shutdown().called("shutdown")
    }

    /// As [`Endpoint::close`].
    pub async fn close(self) -> Result<()> {
        self.endpoint.close().await
    }

    /// Waits for at most `timeout`, and says whether the connection has ended.
    pub fn ends_within(&self, timeout: Duration) -> bool {
        self.news.wait(false, Some(timeout)).is_some()
    }

    /// Ready once the connection has ended. Messages that came before can still be received.
    pub async fn ended(&self) {
        let _how = self.news.next(false).await;
    }
}

impl Deref for Connection {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl From<Error> for Refused {
    fn from(error: Error) -> Self {
        Self { error, data: Vec::new() }
    }
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Refused {}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connecting").field(&self.endpoint.raw).finish()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.endpoint).finish()
    }
}
