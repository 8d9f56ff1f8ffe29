//! Memory that the program has, used in place.

use std::sync::Arc;
use std::time::Duration;

use memmap2::MmapMut;
use rfabric::{Endpoint, ErrorKind, Rights};

use crate::{PATIENCE, connected, hints, manual, on_each_provider, on_tokio, pair, pattern, received};

#[test]
fn shared_bytes_are_sent_and_read_in_place_and_never_written() {
    on_each_provider(|[(a, to_b), (b, to_a)]| {
        let bytes = bytes::Bytes::from(pattern(600_000));
        let view = a.share(bytes.clone()).unwrap();
        let region = a.expose_shared(&view.slice(100..)).unwrap();
        assert_eq!(region.as_ptr(), bytes[100..].as_ptr());
        let sends = [view.slice(7..).slice(..3), view.clone()].map(|part| a.send_from(to_b, &part).start().unwrap());
        assert!(received(&b, 8) == bytes[7..10] && received(&b, 600_000) == bytes);
        sends.into_iter().for_each(|sending| _ = sending.wait(PATIENCE).unwrap());
        assert!(
            b.read(to_a, region.key(), b.buffer(50).unwrap()).wait(PATIENCE).unwrap().buffer[..] == bytes[100..150]
        );

        let refusals = [
            b.write(to_a, region.key(), b.buffer(1).unwrap()).wait(PATIENCE).unwrap_err().error,
            a.receive_into(&view).post(0).unwrap_err().error,
            a.read_into(to_b, region.key(), &view).post(0).unwrap_err().error,
            a.read_batch(to_b).pages(&view, region.key(), 1, [(0, 0)]).wait(PATIENCE).unwrap_err().error,
        ];
        assert!(refusals.iter().all(|error| error.kind() == ErrorKind::AccessDenied), "{refusals:?}");
        assert_eq!(b.send_from(to_a, &view).post(0).unwrap_err().error.kind(), ErrorKind::WrongDomain);
        drop((view, region));
        assert!(bytes.is_unique() && bytes == pattern(600_000));
    });
}

#[test]
fn owned_memory_is_written_in_place_and_comes_back_out_of_reach() {
    fn lend<M: AsMut<[u8]> + Send + 'static>(mut memory: M) {
        let [(a, to_b), (b, _)] = pair(&hints("shm"));
        let (start, region) = (memory.as_mut().as_ptr(), b.expose_owned(memory, Rights::Write).unwrap());
        let key = region.key();
        let write = |key| a.write(to_b, key, a.buffer_from("landed").unwrap()).wait(PATIENCE);
        write(key.slice(5..)).unwrap();
        let mut memory = on_tokio(region.revoke());
        assert_eq!((memory.as_mut().as_ptr(), &memory.as_mut()[5..11]), (start, &b"landed"[..]));

        let successor = b.expose_owned(memory, Rights::Write).unwrap();
        assert_eq!(write(key).unwrap_err().error.kind(), ErrorKind::KeyRejected);
        assert_eq!(successor.to_vec()[0], 0);
    }
    lend(vec![0; 64]);
    lend(vec![0; 64].into_boxed_slice());
    lend(MmapMut::map_anon(8192).unwrap());
}

#[test]
fn a_region_is_a_source_and_a_target() {
    on_each_provider(|[(a, to_b), (b, _)]| {
        let [ours, theirs] = [&a, &b].map(|endpoint| endpoint.expose(64, Rights::ReadWrite).unwrap());
        ours.write(0, b"abcdef");
        a.write_from(to_b, theirs.key().slice(10..), &ours.view(..3)).wait(PATIENCE).unwrap();
        a.send_from(to_b, &ours.view(3..6)).wait(PATIENCE).unwrap();
        assert_eq!(b.receive_into(&theirs.view(13..)).wait(PATIENCE).unwrap().len, 3);
        a.read_into(to_b, theirs.key().slice(10..), &ours.view(58..)).wait(PATIENCE).unwrap();
        assert_eq!(&ours.to_vec()[58..], b"abcdef");
        assert_eq!(a.expose_shared(&ours.view(..)).unwrap_err().kind(), ErrorKind::Invalid);
    });
}

#[test]
fn memory_stays_until_its_last_transfer_has_ended() {
    let [(a, to_b), (b, _)] = connected(&manual("tcp"));
    let region = a.expose_owned(pattern(1 << 20), Rights::Read).unwrap();
    drop(a.send_from(to_b, &region.view(..)).start().unwrap());
    let revoked = region.revoke().wait(Duration::from_millis(5)).unwrap_err();
    assert!(received(&b, 1 << 20) == pattern(1 << 20));
    assert!(revoked.wait(PATIENCE).unwrap() == pattern(1 << 20));
}

#[test]
fn closing_lets_go_of_what_can_never_finish() {
    let [(a, to_b), (b, _)] = connected(&manual("tcp"));
    let (bytes, target) = (Arc::<[u8]>::from([0; 8]), b.expose(8, Rights::Write).unwrap());
    let view = a.share(bytes.clone()).unwrap();
    a.send_from(to_b, &view).matched().post(0).unwrap();
    drop(a.write_batch(to_b).pages(&view, target.key(), 8, [(0, 0)]).start().unwrap());
    drop(view);
    assert_eq!(Arc::strong_count(&bytes), 2);
    drop(a);
    assert_eq!(Arc::strong_count(&bytes), 1);
}

#[test]
fn a_refusal_gives_the_memory_back() {
    let domain = rfabric::Domain::open(&hints("shm").among([Arc::new(Unregistering) as _])).unwrap();
    let refused = domain.endpoint().unwrap().enable().unwrap().expose_owned(pattern(9), Rights::Write).unwrap_err();
    assert_eq!((refused.error.kind(), refused.memory), (ErrorKind::NoRegistrations, pattern(9)));
}

/// shm, with a device that has no registrations left.
struct Unregistering;

impl rfabric::raw::provider::Provider for Unregistering {
    fn name(&self) -> &str {
        "shm"
    }
    fn offers(&self, query: &rfabric::raw::Query<'_>) -> rfabric::Result<Vec<rfabric::Info>> {
        prov_shm::Shm.offers(query)
    }
    unsafe fn open_fabric(
        &self,
        _: &rfabric::raw::FabricAttr,
    ) -> rfabric::Result<Box<dyn rfabric::raw::provider::Fabric>> {
        Ok(fabric_engine::fabric(|_| Ok(Unregistering)))
    }
}

impl fabric_engine::Network for Unregistering {
    fn open(&self, info: &rfabric::Info, timer: fabric_engine::Timer) -> rfabric::Result<fabric_engine::Routes> {
        prov_shm::ShmNetwork.open(info, timer)
    }
    fn canonical(&self, address: &rfabric::Address) -> rfabric::Result<rfabric::Address> {
        prov_shm::ShmNetwork.canonical(address)
    }
    unsafe fn register(
        &self,
        _: &rfabric::raw::RegionAttr<'_>,
    ) -> rfabric::Result<Option<Box<dyn fabric_engine::carrier::DeviceRegion>>> {
        Err(ErrorKind::NoRegistrations.into())
    }
}

#[test]
fn copies_work_at_every_alignment_of_the_memory_and_the_range() {
    struct Skewed(Vec<u8>, usize);
    impl AsMut<[u8]> for Skewed {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0[self.1..]
        }
    }
    let endpoint = Endpoint::open(&hints("shm")).unwrap();
    for (skew, len) in (0..8).flat_map(|skew| [0, 3, 8, 27].map(|len| (skew, len))) {
        let region = endpoint.expose_owned(Skewed(vec![0; skew + len], skew), Rights::Write).unwrap();
        let mut model = vec![0; len];
        for (start, end) in (0..=len).flat_map(|start| (start..=len).map(move |end| (start, end))) {
            let (bytes, mut back) = (Vec::from_iter((start..end).map(|at| (at + end) as u8)), vec![0; end - start]);
            region.write(start, &bytes);
            model[start..end].copy_from_slice(&bytes);
            region.read(start, &mut back);
            assert_eq!((back, &region.to_vec()), (bytes, &model));
        }
        assert_eq!(region.revoke().wait(PATIENCE).ok().unwrap().0, [vec![0; skew], model].concat());
    }
}

#[test]
fn what_the_library_allocates_is_page_aligned() {
    let (endpoint, page) = (Endpoint::open(&hints("shm")).unwrap(), rustix::param::page_size());
    for len in [1, 4096, 5000, 1 << 20] {
        let (buffer, region) = (endpoint.buffer(len).unwrap(), endpoint.expose(len, Rights::Read).unwrap());
        assert_eq!((buffer.as_ptr().addr() % page, region.words().as_ptr().addr() % page), (0, 0));
        assert!(buffer[..] == vec![0; len] && region.words().len() == len.div_ceil(8));
    }
}
