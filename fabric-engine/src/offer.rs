//! What the engine can do, whatever the carrier.

use fabric_core::settings::Setting;
use fabric_core::{
    Caps, DomainAttr, EndpointAttr, EndpointType, Info, Order, Query, ResourceManagement, Result, RxAttr, Threading,
    TxAttr,
};

use crate::carrier::{MAX_SEGMENTS, SMALL_PAYLOAD_LEN};
use crate::key::MAX_KEY_LEN;

/// The most bytes that can be injected, and the most operand bytes in an atomic operation.
pub(crate) const INJECT_LEN: usize = SMALL_PAYLOAD_LEN / 2;

/// The most remote spans in one operation.
pub(crate) const MAX_SPANS: usize = 4;

/// The most segments in one region.
const REGION_SEGMENTS: usize = MAX_SEGMENTS;

/// The most bytes in one transfer.
pub(crate) const MAX_MESSAGE_LEN: usize = 1 << 47;

/// The most bytes that go with a request for a connection, or its answer.
pub(crate) const CONNECTION_DATA_LEN: usize = 1024;

/// The most contexts of each kind in a scalable endpoint.
const MAX_CONTEXTS: usize = 256;

/// Queues grow as they are used, so a large size costs nothing until it is needed.
pub(crate) const DEFAULT_QUEUE_SIZE: usize = 1 << 16;
const MAX_QUEUE_SIZE: usize = 1 << 24;

/// The limit that is stated for objects which only memory and descriptors limit.
const MAX_OBJECTS: usize = 1 << 24;

/// An offer of everything that the engine does, as a reliable connectionless endpoint.
///
/// A provider adds its addresses, names and protocol, and [`Caps::LOCAL_COMM`] and
/// [`Caps::REMOTE_COMM`] as they apply.
pub fn offer(query: &Query<'_>) -> Info {
    let kinds = (Caps::MESSAGING | Caps::ONE_SIDED).with_implied_directions();
    let receiving = Caps::MULTI_RECV | Caps::TAGGED_MULTI_RECV | Caps::DIRECTED_RECV | Caps::TAGGED_DIRECTED_RECV;
    let addressing = Caps::SOURCE | Caps::SOURCE_ERR | Caps::NAMED_RX_CTX | Caps::AV_USER_ID | Caps::SHARED_AV;
    let msg_order = Order::all() - Order::DATA;
    let queue_size = |asked: fn(&Info) -> usize| query.hints.map_or(0, asked).clamp(DEFAULT_QUEUE_SIZE, MAX_QUEUE_SIZE);
    let key_size = |asked: fn(&Info) -> usize| query.hints.map_or(0, asked).min(MAX_KEY_LEN);
    Info {
        caps: kinds | receiving | addressing | Caps::FENCE | Caps::TRIGGER | Caps::RMA_EVENT,
        tx: TxAttr {
            msg_order,
            inject_size: INJECT_LEN,
            size: queue_size(|hints| hints.tx.size),
            iov_limit: MAX_SEGMENTS,
            rma_iov_limit: MAX_SPANS,
            ..TxAttr::default()
        },
        rx: RxAttr { msg_order, size: queue_size(|hints| hints.rx.size), iov_limit: MAX_SEGMENTS, ..RxAttr::default() },
        endpoint: EndpointAttr {
            kind: EndpointType::RDM,
            protocol_version: 1,
            max_msg_size: MAX_MESSAGE_LEN,
            max_order_raw_size: MAX_MESSAGE_LEN,
            // A larger read is answered straight from the region, which a later write may reach first.
            max_order_war_size: SMALL_PAYLOAD_LEN,
            max_order_waw_size: MAX_MESSAGE_LEN,
            mem_tag_format: 0xaaaa_aaaa_aaaa_aaaa,
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            auth_key_size: key_size(|hints| hints.endpoint.auth_key_size),
            ..EndpointAttr::default()
        },
        domain: DomainAttr {
            threading: Threading::SAFE,
            resource_mgmt: ResourceManagement::ENABLED,
            mr_key_size: size_of::<u64>(),
            cq_data_size: size_of::<u64>(),
            cq_cnt: MAX_OBJECTS,
            ep_cnt: MAX_OBJECTS,
            tx_ctx_cnt: MAX_OBJECTS,
            rx_ctx_cnt: MAX_OBJECTS,
            max_ep_tx_ctx: MAX_CONTEXTS,
            max_ep_rx_ctx: MAX_CONTEXTS,
            max_ep_stx_ctx: MAX_OBJECTS,
            max_ep_srx_ctx: MAX_OBJECTS,
            max_err_data: CONNECTION_DATA_LEN,
            cntr_cnt: MAX_OBJECTS,
            mr_iov_limit: REGION_SEGMENTS,
            mr_cnt: MAX_OBJECTS,
            max_cntr_value: u64::MAX,
            max_err_cntr_value: u64::MAX,
            auth_key_size: key_size(|hints| hints.domain.auth_key_size),
            ..DomainAttr::default()
        },
        ..Info::default()
    }
}

/// The orders that have a device's access wait a round trip for earlier messages.
pub(crate) const AFTER_MESSAGES: Order = Order::RAS.union(Order::WAS);

/// For a provider whose device does RMA: leaves `FI_ORDER_RAS` and `FI_ORDER_WAS` to the hints that ask for them.
pub fn relax_order(offer: &mut Info, query: &Query<'_>) {
    if let Some(hints) = query.hints {
        let unwanted = AFTER_MESSAGES - (hints.tx.msg_order | hints.rx.msg_order);
        offer.tx.msg_order -= unwanted;
        offer.rx.msg_order -= unwanted;
    }
}

/// Describes a provider's variable for the transmit queue.
pub const TX_SIZE_HELP: &str = "Allow at least this many outstanding operations, up to 16m (default and least: 64k).";
/// Describes a provider's variable for the receive queue.
pub const RX_SIZE_HELP: &str = "Allow at least this many posted receives, up to 16m (default and least: 64k).";

/// Raises an offer's transmit and receive queue sizes to what these variables say.
pub fn deepen_queues(offer: &mut Info, settings: [&Setting; 2]) -> Result<()> {
    for (size, setting) in [&mut offer.tx.size, &mut offer.rx.size].into_iter().zip(settings) {
        *size = (*size).max(setting.limit()?.unwrap_or(0).min(MAX_QUEUE_SIZE as u64) as usize);
    }
    Ok(())
}

/// Adds a connected and a datagram endpoint for each of a provider's [`offer`]s, after them all.
///
/// A provider that has a [`DatagramSocket`](crate::DatagramSocket) states its limits in `adapt_datagram`.
pub fn with_every_kind(mut offers: Vec<Info>, adapt_datagram: impl Fn(&mut Info)) -> Vec<Info> {
    let of_kind = |offer: &Info, kind, lacks: Caps| {
        let mut offer = offer.clone();
        (offer.endpoint.kind, offer.domain.max_ep_tx_ctx, offer.domain.max_ep_rx_ctx) = (kind, 1, 1);
        offer.caps -= lacks | Caps::NAMED_RX_CTX;
        offer
    };
    let connected = offers.iter().map(|offer| of_kind(offer, EndpointType::MSG, Caps::SOURCE_ERR));
    let datagram = offers.iter().map(|offer| {
        let tags = Caps::TAGGED | Caps::TAGGED_MULTI_RECV | Caps::TAGGED_DIRECTED_RECV;
        let lacks = tags | Caps::ONE_SIDED | Caps::ONE_SIDED_DIRECTIONS | Caps::RMA_EVENT | Caps::FENCE;
        let mut offer = of_kind(offer, EndpointType::DGRAM, lacks);
        (offer.tx.msg_order, offer.rx.msg_order, offer.tx.rma_iov_limit) = (Order::empty(), Order::empty(), 0);
        let EndpointAttr { kind, protocol, protocol_version, tx_ctx_cnt, rx_ctx_cnt, auth_key_size, .. } =
            offer.endpoint;
        let max_msg_size = SMALL_PAYLOAD_LEN;
        offer.endpoint = EndpointAttr {
            kind,
            protocol,
            protocol_version,
            tx_ctx_cnt,
            rx_ctx_cnt,
            max_msg_size,
            auth_key_size,
            ..Default::default()
        };
        adapt_datagram(&mut offer);
        offer
    });
    let others: Vec<_> = connected.chain(datagram).collect();
    offers.extend(others);
    offers
}
