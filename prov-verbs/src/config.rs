//! The provider's settings, which pass the same check as any other attribute.

use std::time::Duration;

use fabric_core::settings::{Kind, NameFilter, Setting, peer_timeout};
use fabric_core::{Fault, Faults, Result, log};

use crate::check::Field;
use crate::{Gid, Mtu, Port};

macro_rules! settings {
    ($($name:ident: $kind:ident, $help:literal;)*) => {
        $(pub(crate) static $name: Setting = Setting::new(concat!("FI_VERBS_", stringify!($name)), Kind::$kind, $help);)*
        pub(crate) static ALL: &[&Setting] = &[$(&$name),*];
    };
}

settings! {
    DEVICE_NAME: Text, "Use only the devices whose names start with one of these, or these ports (mlx4_0:2), separated by commas; after ^ all but these (default: all).";
    IFACE: Text, "Use only the addresses of the network interfaces whose names start with one of these, or after ^ of all but these (default: all).";
    USE_CM: Boolean, "Whether a port with an IP address connects through rdma_cm (default: yes).";
    GID_IDX: Integer, "The source GID, where rdma_cm does not choose it (default: on Ethernet a routable RoCE v2 one, otherwise 0).";
    PKEY_INDEX: Integer, "The partition, where rdma_cm does not choose it (default: 0).";
    MTU: Size, "The highest MTU of a connection: 256, 512, 1024, 2048 or 4096 (default: the port's).";
    RETRY_CNT: Integer, "How often a packet is sent again, from 0 to 7 (default: 6).";
    RNR_RETRY: Integer, "How often a send waits for a receive buffer, from 0 to 7, which means for ever (default: 7).";
    TIMEOUT: Integer, "A packet is sent again after 4.096 us times 2 to this power, from 0 to 31 (default: what fits FI_RFABRIC_PEER_TIMEOUT, or 15 with several rails).";
    MIN_RNR_TIMER: Integer, "The code of a sender's wait for a receive buffer, from 0 to 31 (default: 12, which is 0.64 ms).";
    RD_ATOMIC: Integer, "The most RDMA reads and atomics under way on a connection (default: 16, or the device's limit).";
    TX_SIZE: Size, "The depth of each send queue, up to the device's limit (default: 128).";
    RX_SIZE: Size, "The receive buffers that an endpoint starts with; it adds more for many peers (default: 256).";
    INLINE_SIZE: Size, "The most bytes that are sent inline, up to the device's limit, which 0 stands for (default: 220).";
    TRAFFIC_CLASS: Integer, "The traffic class, from 0 to 255, where the program's tclass names no DSCP; it is four times the DSCP (default: rdma_cm's, or 0).";
    SERVICE_LEVEL: Integer, "The service level, from 0 to 15 (default: rdma_cm's, or 0).";
    KEEPALIVE: Text, "The time after which a silent peer is probed; 0 turns that off (default: 5s, or an eighth of FI_RFABRIC_PEER_TIMEOUT if that is less).";
}

/// More than any device takes. Opening a queue pair lowers it until that does.
const MOST_INLINE: u32 = 1024;

const USUAL_DEPTH: u64 = 16;

const USUAL_KEEPALIVE: Duration = Duration::from_secs(5);

/// The `timeout` of an endpoint with several rails. Seven tries take 0.94 s.
const RAIL_TIMEOUT: u64 = 15;

/// What a `timeout` doubles.
const TIMEOUT_UNIT: Duration = Duration::from_nanos(4096);

/// The `FI_VERBS_*` settings. The numbers are wide, so that the check can name any that is too large.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each is the variable of its name")]
pub struct Config {
    pub device_name: Option<NameFilter>,
    pub iface: Option<NameFilter>,
    pub use_cm: bool,
    pub gid_idx: Option<u64>,
    pub pkey_index: u64,
    pub mtu: Option<Mtu>,
    pub retry_cnt: u64,
    pub rnr_retry: u64,
    pub timeout: u64,
    pub min_rnr_timer: u64,
    pub rd_atomic: Option<u64>,
    pub tx_size: u32,
    pub rx_size: u32,
    pub inline_size: u32,
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    pub keepalive: Option<Duration>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            device_name: None,
            iface: None,
            use_cm: true,
            gid_idx: None,
            pkey_index: 0,
            mtu: None,
            // Soft-RoCE takes 7 for "for ever", and would never find that a host has died.
            retry_cnt: 6,
            rnr_retry: 7,
            timeout: 20,
            min_rnr_timer: 12,
            rd_atomic: None,
            tx_size: 128,
            rx_size: 256,
            inline_size: 220,
            traffic_class: None,
            service_level: None,
            keepalive: Some(USUAL_KEEPALIVE),
        }
    }
}

impl Config {
    /// Chooses `keepalive` and `timeout` so that a silent host is given up as late as can be within `limit`.
    ///
    /// Only the device can tell silence from a peer that does not poll, and its waits are powers of two.
    #[must_use]
    pub fn with_peer_timeout(self, limit: Duration) -> Self {
        let keepalive = USUAL_KEEPALIVE.min(limit / 8);
        // A peer is probed in the second round after the last request to it.
        let each_try = (limit - 2 * keepalive).as_nanos() / (u128::from(self.retry_cnt) + 1);
        let timeout = (each_try / TIMEOUT_UNIT.as_nanos()).max(2).ilog2().min(31).into();
        Self { keepalive: Some(keepalive), timeout, ..self }
    }

    /// Has a silent rail given up soon, unless `FI_VERBS_TIMEOUT` says otherwise.
    pub(crate) fn for_rails(&self) -> Self {
        Self {
            timeout: if TIMEOUT.text().is_some() { self.timeout } else { self.timeout.min(RAIL_TIMEOUT) },
            ..self.clone()
        }
    }

    /// What the environment says.
    pub fn from_environment() -> Result<Self> {
        let (mut faults, usual) = (Faults::new(), Self::default());
        let use_cm = faults.absorb(USE_CM.boolean()).flatten().unwrap_or(usual.use_cm);
        let mtus = ["256", "512", "1024", "2048", "4096"];
        let mtus: Vec<_> = mtus.into_iter().zip((1..).map_while(Mtu::from_code)).collect();
        let mtu = faults.absorb(MTU.choice(&mtus)).flatten();
        let limit = faults.absorb(peer_timeout());
        let keepalive = faults.absorb(KEEPALIVE.seconds(0..=u32::MAX.into())).flatten();
        let [traffic_class, service_level] = [(&TRAFFIC_CLASS, 255), (&SERVICE_LEVEL, 15)]
            .map(|(setting, most)| faults.absorb(setting.number(0..=most)).flatten().map(|value| value as u8));
        let mut number = |setting: &Setting, least| faults.absorb(setting.number(least..=u32::MAX.into())).flatten();
        let usual = Self { retry_cnt: number(&RETRY_CNT, 0).unwrap_or(usual.retry_cnt), ..usual };
        let usual = limit.into_iter().fold(usual, Self::with_peer_timeout);
        let names = |setting: &Setting| setting.filter().filter(|filter| !filter.names().is_empty());
        let config = Self {
            device_name: names(&DEVICE_NAME),
            iface: names(&IFACE),
            use_cm,
            gid_idx: number(&GID_IDX, 0),
            pkey_index: number(&PKEY_INDEX, 0).unwrap_or(usual.pkey_index),
            mtu,
            retry_cnt: usual.retry_cnt,
            rnr_retry: number(&RNR_RETRY, 0).unwrap_or(usual.rnr_retry),
            timeout: number(&TIMEOUT, 0).unwrap_or(usual.timeout),
            min_rnr_timer: number(&MIN_RNR_TIMER, 0).unwrap_or(usual.min_rnr_timer),
            rd_atomic: number(&RD_ATOMIC, 0),
            tx_size: number(&TX_SIZE, 2).map_or(usual.tx_size, |size| size as u32),
            rx_size: number(&RX_SIZE, 2).map_or(usual.rx_size, |size| size as u32),
            inline_size: number(&INLINE_SIZE, 0)
                .map_or(usual.inline_size, |size| if size == 0 { MOST_INLINE } else { size as u32 }),
            traffic_class,
            service_level,
            keepalive: keepalive.or(usual.keepalive).filter(|interval| !interval.is_zero()),
        };
        faults.into_result().map(|()| config)
    }

    /// Lists every setting that `port` cannot be used with.
    pub fn check(&self, port: &Port) -> Result<()> {
        let numbers = [
            (&RETRY_CNT, Field::RetryCnt, self.retry_cnt),
            (&RNR_RETRY, Field::RnrRetry, self.rnr_retry),
            (&TIMEOUT, Field::Timeout, self.timeout),
            (&MIN_RNR_TIMER, Field::MinRnrTimer, self.min_rnr_timer),
            (&PKEY_INDEX, Field::PkeyIndex, self.pkey_index),
            (&RD_ATOMIC, Field::MaxRdAtomic, self.rd_atomic.unwrap_or(0)),
            (&RD_ATOMIC, Field::MaxDestRdAtomic, self.rd_atomic.unwrap_or(0)),
        ];
        let mut faults = Faults::new();
        let mut blame = |setting: &Setting, fault: Option<Fault>| {
            faults.add(fault.map(|fault| fault.remedy(format!("change {}", setting.name))));
        };
        numbers.into_iter().for_each(|(setting, field, value)| blame(setting, field.fault(value, port)));
        blame(&MTU, self.mtu.and_then(|mtu| mtu.fault(port)));
        let unknown = self.gid_idx.filter(|_| self.gid(port).is_none());
        blame(&GID_IDX, unknown.map(|index| port.unknown_gid("sgid_index", index)));
        // The call that meets a bad setting may be a probe, whose refusal nobody sees.
        faults.into_result().inspect_err(log::announce_once)
    }

    pub(crate) fn gid(&self, port: &Port) -> Option<Gid> {
        self.gid_idx.map_or_else(|| port.best_gid(), |index| port.gid(u8::try_from(index).ok()?.into())).copied()
    }

    pub(crate) fn mtu(&self, port: &Port) -> Mtu {
        self.mtu.unwrap_or(Mtu::MAX).min(port.mtu)
    }

    /// How many reads and atomics a connection may have under way, on a device with this `limit`.
    pub(crate) fn depth(&self, limit: u8) -> u8 {
        self.rd_atomic.unwrap_or(USUAL_DEPTH).min(limit.into()) as u8
    }

    /// Whether any port of `device` may be used.
    pub(crate) fn admits_device(&self, device: &str) -> bool {
        let names_a_port =
            |name: &String| name.split_once(':').is_some_and(|(name, _)| name.eq_ignore_ascii_case(device));
        self.device_name.as_ref().is_none_or(|filter| {
            filter.lists_prefix_of(device) != filter.excludes()
                || !filter.excludes() && filter.names().iter().any(names_a_port)
        })
    }

    pub(crate) fn admits_port(&self, port: &Port) -> bool {
        self.device_name.as_ref().is_none_or(|filter| {
            (filter.lists_prefix_of(&port.device) || filter.lists(&format!("{}:{}", port.device, port.number)))
                != filter.excludes()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_host_is_given_up_within_the_peer_timeout_and_after_a_third_of_it() {
        for (seconds, retry_cnt) in (2..=3600).flat_map(|seconds| [(seconds, 0), (seconds, 6)]) {
            let limit = Duration::from_secs(seconds);
            let config = Config { retry_cnt, ..Config::default() }.with_peer_timeout(limit);
            let retries = TIMEOUT_UNIT * (1 << config.timeout) * (retry_cnt as u32 + 1);
            assert!(limit / 3 < retries && retries + 2 * config.keepalive.unwrap() <= limit, "{seconds} s");
        }
        let (usual, derived) = (Config::default(), Config::default().with_peer_timeout(Duration::from_secs(60)));
        assert_eq!((usual.timeout, usual.keepalive), (derived.timeout, derived.keepalive));
    }
}
