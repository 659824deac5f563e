//! The operators' commands on rented clusters.

use sunward_domain::reason::FleetNote;
use sunward_domain::{NodeName, Usd};
use sunward_protocol::agent::Market;
use sunward_protocol::api::{ApiError, Caller, ErrorCode, PriceRequest, Reclaimed};

use crate::region::controllers::leasing;
use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::state::{Capacity, Leases, Queue};

/// Overrides a cluster's price, or limits its supply.
pub fn set_price(
    env: &Env,
    out: &mut Outbox,
    leases: &mut Leases,
    queue: &Queue,
    caller: &Caller,
    request: PriceRequest,
) -> Result<ClusterId, ApiError> {
    if request.usd_per_gpu_hour.is_some_and(|usd| !Market::PRICES.contains(&usd)) {
        return Err(ErrorCode::InvalidRequest
            .because(format!("`usd_per_gpu_hour` must be from 0 to {}", Market::PRICES.end())));
    }
    let name = request.cluster.clone();
    let cluster = env.cluster_named(&name).expect("the request was routed to the cluster's region");
    leases[cluster].market_mut().set_override(out, request);
    leasing::on_market_changed(env, out, &mut leases[cluster], queue);
    let Market { nodes, usd_per_gpu_hour } = leases[cluster].market().offer();
    out.emit(
        env,
        FleetNote::Priced {
            by: caller.user().clone(),
            cluster: name,
            usd_per_gpu_hour: Usd(usd_per_gpu_hour),
            nodes,
        },
    );
    Ok(cluster)
}

/// Takes a leased node away immediately, as a spot market would.
pub fn reclaim(
    env: &Env,
    out: &mut Outbox,
    leases: &mut Leases,
    capacity: &mut Capacity,
    node: NodeName,
) -> Result<Reclaimed, ApiError> {
    let unleased =
        || ErrorCode::NotFound.because(format!("{node} is not a leased node; `sunward fleet` lists them"));
    let cluster = leases.cluster_of(&node).ok_or_else(unleased)?;
    let was_wanted = leases[cluster].is_wanted(&node);
    leasing::release(env, out, leases, capacity, cluster, &node);
    if was_wanted {
        leasing::count_reclaim(env, out, leases, capacity, cluster);
    }
    Ok(Reclaimed { node })
}
