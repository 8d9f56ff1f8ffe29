//! Making and ending an endpoint's connection. Each outcome comes to its event queue.

use super::{Endpoint, Role, confirm};
use crate::object::listener::{check_connected, check_data};
use crate::provider::Origin;
use crate::{Address, Domain, EndpointOption, ErrorKind, Fault, Info, Result};

impl Endpoint {
    pub(in crate::object) fn open_from(domain: &Domain, info: &Info, origin: Origin<'_>) -> Result<Self> {
        check_connected(info)?;
        let info = confirm(domain, info)?;
        Ok(Self::new(domain, domain.inner().open_endpoint_from(&info, origin)?, info, Role::Plain, None))
    }

    /// Asks the listener at `address`, or at the endpoint's destination, for a connection. It
    /// enables the endpoint, which connects once in its life.
    pub fn connect(&self, address: Option<&Address>, data: &[u8]) -> Result<()> {
        let connect = || {
            let nowhere = || Fault::value(ErrorKind::Invalid, "addr", "NULL", "is not valid without a dest_addr");
            let address = address.or(self.0.info.destination.as_ref()).ok_or_else(nowhere)?;
            self.prepare_to_greet(data)?;
            self.0.inner.connect(address, data)
        };
        connect().map_err(self.0.node.in_call("fi_connect"))
    }

    /// Grants the request that it was [opened from](Domain::open_from_request). It enables the endpoint.
    pub fn accept(&self, data: &[u8]) -> Result<()> {
        self.prepare_to_greet(data).and_then(|()| self.0.inner.accept(data)).map_err(self.0.node.in_call("fi_accept"))
    }

    /// Ends the connection. What has not completed is cancelled.
    pub fn shutdown(&self) -> Result<()> {
        self.check_has_connection().and_then(|()| self.0.inner.shutdown()).map_err(self.0.node.in_call("fi_shutdown"))
    }

    /// The other end of the connection.
    pub fn peer(&self) -> Result<Address> {
        self.check_has_connection().and_then(|()| self.0.inner.peer()).map_err(self.0.node.in_call("fi_getpeer"))
    }

    fn check_has_connection(&self) -> Result<()> {
        self.check_role("has no connection", &[Role::Plain])?;
        check_connected(&self.0.info)
    }

    fn prepare_to_greet(&self, data: &[u8]) -> Result<()> {
        self.check_has_connection()?;
        check_data(data, self.0.inner.option(EndpointOption::CM_DATA_SIZE)?.unwrap_or(0))?;
        self.enable_if_bound(true)
    }
}
