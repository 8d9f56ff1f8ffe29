//! An endpoint under the engine.

use std::sync::Arc;

use fabric_core::provider::Provider;
use fabric_core::*;

use super::node::PATIENCE;

pub struct Side {
    pub endpoint: Endpoint,
    pub queue: CompletionQueue,
    vector: AddressVector,
}

impl Side {
    pub fn open() -> Self {
        Self::on(prov_shm::Shm, &Query::default())
    }

    pub fn on(provider: impl Provider + 'static, query: &Query<'_>) -> Self {
        let registry = Registry::from_iter([Arc::new(provider) as Arc<dyn Provider>]);
        let info = registry.discover(query).unwrap().remove(0);
        let domain = registry.open_fabric(&info.fabric).unwrap().open_domain(&info).unwrap();
        let vector = domain.open_address_vector(&AvAttr::default()).unwrap();
        let queue = domain.open_completion_queue(&CqAttr { wait: WaitObject::FD, ..CqAttr::default() }).unwrap();
        let endpoint = domain.open_endpoint(&info).unwrap();
        endpoint.bind_address_vector(&vector, BindFlags::empty()).unwrap();
        endpoint.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV).unwrap();
        endpoint.enable().unwrap();
        Self { endpoint, queue, vector }
    }

    pub fn address(&self) -> Address {
        self.endpoint.address().unwrap()
    }

    pub fn meet(&self, address: impl ToString) -> Addr {
        self.vector.insert(&address.to_string().parse().unwrap()).unwrap()
    }

    pub fn start_sending(&self, peer: Addr, bytes: &'static [u8]) {
        let (segments, context, flags) = ([bytes.into()], Context(0), OpFlags::COMPLETION);
        let message = Message { buffers: Buffers::new(&segments), peer, tag: None, data: 0, context, flags };
        // SAFETY: the bytes never change.
        unsafe { self.endpoint.send(message) }.unwrap();
    }

    /// The next completion, or the error of the next failure.
    pub fn complete(&self) -> Result<Completion> {
        let mut done = [Completion::default()];
        match self.queue.read_blocking(&mut Entries::new(&mut done), Some(PATIENCE)) {
            Err(error) if error.kind() == ErrorKind::FailureAvailable => Err(self.queue.read_failure().unwrap().error),
            outcome => outcome.map(|()| done[0]),
        }
    }

    /// No send may be under way.
    pub fn receive(&self, len: usize) -> Vec<u8> {
        let mut room = vec![0; len];
        let (segments, context, flags) = ([IoVec::from(&mut room[..])], Context(1), OpFlags::COMPLETION);
        let buffers = Buffers::new(&segments);
        // SAFETY: the room is left alone until the receive has completed.
        unsafe { self.endpoint.receive(Receive { buffers, peer: Addr::UNSPEC, tag: None, ignore: 0, context, flags }) }
            .unwrap();
        assert_eq!(self.complete().map(|done| (done.context, done.len)).unwrap(), (context, len));
        room
    }
}
