//! What is not a peer's gets one line and no mailbox, and disturbs nothing.

use prov_gni_sim::ugni::Credentials;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};

use super::*;

/// Says its address, and then the first message that it gets.
fn serve() {
    let (mut side, mut room) = (Side::of(GniSim::default()), [0; 6]);
    side.endpoint.enable().unwrap();
    side.receive(room[..].as_mut().into());
    say(&side.endpoint.address().unwrap().to_string());
    side.finish_alone().unwrap();
    say(&String::from_utf8_lossy(&room));
    listen();
}

#[test]
fn stray_packets_other_versions_and_idle_callers_are_dropped() {
    if role().is_some() {
        return serve();
    }
    let (config, Credentials { ptag, cookie }) = (config(), Credentials::default());
    let (mut server, mut lines) = Helper::start_watched("server", &[("FI_GNI_SIM_NODE", &config.node.id.to_string())]);
    let address: Address = server.hear().parse().unwrap();
    let cdm_id = u32::from_ne_bytes(address.as_bytes()[4..8].try_into().unwrap());
    let name = format!("rfabric/gni-sim/{}/{}/{cdm_id}", rustix::process::geteuid().as_raw(), config.node.id);
    let greeting = |magic: &[u8], credits| {
        [magic, [ptag.into(), 1, cookie, credits, 64].map(u32::to_ne_bytes).as_flattened()].concat()
    };
    for (packet, words) in [
        (b"GET / HTTP/1.1".to_vec(), "is not an rfabric endpoint"),
        (vec![1; 60_000], "is not an rfabric endpoint"),
        (greeting(b"rfabgni\x01", 1), "has another version"),
        (greeting(b"rfabgni\x02", u32::MAX), "has sent a malformed greeting"),
        (greeting(b"rfabgni\x02", 1), "has sent no mailbox"),
        (Vec::new(), "sent no hello"),
    ] {
        let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()).unwrap();
        if !packet.is_empty() {
            net::send(&socket, &packet, SendFlags::NOSIGNAL).unwrap();
        }
        let line = lines.next().unwrap().unwrap();
        assert!(line.contains(words) && line.contains(&address.to_string()), "{line}");
        // The reset is reported ahead of the packets that came before it.
        _ = net::sockopt::socket_error(&socket).unwrap();
        let answer = || net::recv(&socket, &mut [0; 8], RecvFlags::empty()).map_or(0, |(len, _)| len);
        // Another version is told this one, so that it does not try again.
        assert_eq!(answer() > 0, words == "has another version");
        assert_eq!(answer(), 0);
    }
    let mut peer = Side::enabled(config);
    peer.meet(&address);
    peer.send(b"a peer"[..].into());
    peer.finish_alone().unwrap();
    assert_eq!(server.hear(), "a peer");
}
