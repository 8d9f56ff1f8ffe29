//! An endpoint of the raw API, which registers nothing and reads its queue only when told to.

use std::time::Duration;

use rfabric::raw::*;

pub struct Bare {
    endpoint: Endpoint,
    queue: CompletionQueue,
    vector: AddressVector,
}

impl Bare {
    pub fn open(hints: &rfabric::Hints, queue_size: usize) -> Self {
        let info = hints.offers().unwrap()[0].info().clone();
        let domain = rfabric::registry().open_fabric(&info.fabric).unwrap().open_domain(&info).unwrap();
        let vector = domain.open_address_vector(&AvAttr::default()).unwrap();
        let queue = CqAttr { size: queue_size, wait: WaitObject::FD, ..CqAttr::default() };
        let (queue, endpoint) = (domain.open_completion_queue(&queue).unwrap(), domain.open_endpoint(&info).unwrap());
        endpoint.bind_address_vector(&vector, BindFlags::empty()).unwrap();
        endpoint.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV).unwrap();
        endpoint.enable().unwrap();
        Self { endpoint, queue, vector }
    }

    pub fn address(&self) -> Address {
        self.endpoint.address().unwrap()
    }

    pub fn meet(&self, address: &str) -> Addr {
        self.vector.insert(&address.parse().unwrap()).unwrap()
    }

    pub fn send(&self, peer: Addr, tag: Option<u64>, bytes: &'static [u8], number: usize) -> Result<()> {
        let (segments, context, flags) = ([bytes.into()], Context(number), OpFlags::COMPLETION);
        // SAFETY: the bytes never change.
        unsafe { self.endpoint.send(Message { buffers: Buffers::new(&segments), peer, tag, data: 0, context, flags }) }
    }

    /// # Safety
    ///
    /// The room is left alone until the receive has completed.
    pub unsafe fn receive(&self, room: &mut [u8], tag: Option<u64>, number: usize) {
        let (segments, context, flags) = ([room.into()], Context(number), OpFlags::COMPLETION);
        let buffers = Buffers::new(&segments);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.endpoint.receive(Receive { buffers, peer: Addr::UNSPEC, tag, ignore: 0, context, flags }) }
            .unwrap();
    }

    /// The number of the next operation to succeed, if one ends in time.
    #[track_caller]
    pub fn completion(&self, timeout: Duration) -> Option<usize> {
        let mut done = [Completion::default()];
        let entries = &mut Entries::new(&mut done);
        let read =
            if timeout.is_zero() { self.queue.read(entries) } else { self.queue.read_blocking(entries, Some(timeout)) };
        let has_failed = read.as_ref().is_err_and(|error| error.kind() == ErrorKind::FailureAvailable);
        assert!(!has_failed, "{}", self.queue.read_failure().unwrap().error);
        read.ok().map(|()| done[0].context.0)
    }
}
