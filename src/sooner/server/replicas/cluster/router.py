"""Has Ray Serve follow the front's placement."""

import time

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from sooner.server.replicas.placement import Ticket
from sooner.server.replicas.pool import SILENT_SECONDS


class AffinityRouter(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest
    ) -> list[list[RunningReplica]]:
        """Ray calls this again for as long as none of those returned takes the request."""
        pending_request.routing_context.should_backoff = True
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if receipt := pending_request.kwargs.get("receipt"):  # If its replica has gone, any other will ignore it.
            return [[replicas.get(receipt.replica, candidate_replicas[0])]]
        ticket: Ticket = pending_request.kwargs["ticket"]
        # With a second choice on offer, Ray would take it whenever the first needed 0.1 s to answer a probe.
        chosen = [replicas[ticket.placement.place(ticket, list(replicas))]]
        return [chosen] if time.time() - pending_request.created_at < SILENT_SECONDS else [chosen, candidate_replicas]
