//! Keeping programs that choose by PCI address off the cards that cannot stand in for the best one.

use super::{Nic, NicAttr};
use crate::Info;

/// With one of these, hwloc may know no PCI device. MPICH then crashes on any address.
const OWN_TOPOLOGY: [&str; 4] = ["HWLOC_COMPONENTS", "HWLOC_XMLFILE", "HWLOC_SYNTHETIC", "HWLOC_FSROOT"];

/// Takes the PCI address from each answer whose card is no match for that of its provider's first answer.
///
/// MPICH ignores the order of the answers once any has a PCI address, and deals its ranks out over all that have one.
/// That would move a job from InfiniBand or from a bond to the management port.
pub fn hide_lesser_cards(answers: &mut [Info]) {
    hide(answers, OWN_TOPOLOGY.iter().any(|name| std::env::var_os(name).is_some()));
}

/// If an address `is_risky`, it is given only where there is another card to choose.
fn hide(answers: &mut [Info], is_risky: bool) {
    for answers in answers.chunk_by_mut(|one, next| one.fabric.prov_name == next.fabric.prov_name) {
        let Some(best) = answers[0].nic.clone() else { continue };
        let is_rival = |nic: &Nic| nic.pci.is_some() && nic.pci != best.pci && is_a_match(nic, &best);
        let hides_all = is_risky && !answers.iter().filter_map(|answer| answer.nic.as_ref()).any(is_rival);
        for nic in answers.iter_mut().filter_map(|answer| answer.nic.as_mut()) {
            if nic.pci.is_some() && (hides_all || !is_a_match(nic, &best)) {
                *nic = NicAttr { pci: None, ..NicAttr::clone(nic) }.into();
            }
        }
    }
}

fn is_a_match(card: &NicAttr, best: &NicAttr) -> bool {
    best.pci.is_some() && card.link.network_type == best.link.network_type && card.link.speed >= best.link.speed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PciAddress;

    /// Which of these answers, each a provider, a bus, a network and a speed, keep a PCI address.
    fn shown<const N: usize>(cards: [(&str, Option<u8>, &str, u64); N], is_risky: bool) -> [bool; N] {
        let mut answers = cards.map(|(provider, bus, network, speed)| {
            let (mut info, mut nic) = (Info::default(), NicAttr::default());
            nic.pci = bus.map(|bus| PciAddress { domain: 0, bus, device: 0, function: 0 });
            (nic.link.network_type, nic.link.speed) = (Some(network.to_owned()), speed);
            (info.fabric.prov_name, info.nic) = (Some(provider.to_owned()), Some(nic.into()));
            info
        });
        hide(&mut answers, is_risky);
        answers.map(|answer| answer.nic.unwrap().pci.is_some())
    }

    #[test]
    fn only_cards_as_good_as_the_first_keep_their_address() {
        let cards = [
            ("auto", Some(1), "InfiniBand", 100),
            ("auto", Some(2), "InfiniBand", 100),
            ("auto", Some(3), "InfiniBand", 56),
            ("auto", Some(4), "Ethernet", 100),
            ("tcp", Some(4), "Ethernet", 100),
            ("tcp", Some(5), "Ethernet", 200),
        ];
        assert_eq!(shown(cards, false), [true, true, false, false, true, true]);
    }

    #[test]
    fn no_card_outbids_a_first_answer_that_has_none() {
        assert_eq!(shown([("tcp", None, "Ethernet", 0), ("tcp", Some(1), "Ethernet", 1)], false), [false, false]);
    }

    #[test]
    fn a_risky_address_is_given_only_for_a_choice() {
        let [one, two] = [1, 2].map(|bus| ("tcp", Some(bus), "Ethernet", 1));
        assert_eq!([shown([one, one], true), shown([one, two], true)], [[false; 2], [true; 2]]);
    }
}
