"""What the steps of one plan share."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext

from optplan.models.common.enums import ComputeKernel
from optplan.models.costs.dense_gradients import gathering_share
from optplan.models.costs.replicas import averages
from optplan.models.step.phases import PhaseKey, Stage
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.ranks import Guard
from optplan.runtime.comm.replicas import Replicas
from optplan.runtime.comm.timer import Scheduler
from optplan.runtime.comm.watchdog import Watchdog
from optplan.runtime.inputs.input_dist import InputDist
from optplan.runtime.lookups.base import Context, Lookup
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.routing.named_outputs import compact_outputs
from optplan.runtime.routing.routing import Routing
from optplan.runtime.step.averaging import Averager
from optplan.runtime.step.layouts import Layouts
from optplan.runtime.step.locator import Locator
from optplan.runtime.step.outputs import Outputs

_REPLICA_SYNC = PhaseKey(Stage.REPLICA_SYNC)


class StepRunner:
    """Ids have ranks of their own, since a prefetch sends them at any time.

    Args:
        steps: The number of updates that each table has had, which the runner keeps up to date.

    Attributes:
        output_tables: The table of each feature in each output, by that output's name.
        records: Each is told of the rows that a step changes.
    """

    def __init__(
        self,
        routing: Routing,
        lookups: Mapping[LookupKind, Lookup],
        concatenate: Mapping[str, Sequence[str]],
        replicas: Replicas,
        id_replicas: Replicas,
        context: Context,
        steps: dict[str, int],
        watchdog: Watchdog,
        compact: Sequence[str] | None = None,
    ) -> None:
        self.routing, self.lookups, self.replicas, self.context, self.steps = routing, lookups, replicas, context, steps
        self.watchdog, self.ranks, job = watchdog, replicas.within, routing.plan.job
        outputs, own = Outputs(routing, concatenate), routing.outputs
        self.output_tables = {output.key: [output.table] for output in own}
        self.output_tables |= {name: [own[i].table for i in indices] for name, indices in outputs.concatenated.items()}
        chosen = compact_outputs(compact, routing)
        self.compact_keys = tuple(routing.outputs[index].key for index in chosen)
        self.input_dist = InputDist(routing, outputs.concatenated, id_replicas, context.device, chosen)
        self.locator = Locator(routing, lookups, replicas.everyone, context.device)
        self.layouts = Layouts(routing, self.input_dist.routes, outputs)
        self.buffers, self.scheduler, self.is_retired = Buffers(context.device), Scheduler(), False
        self.gathering_share = gathering_share(job)
        # A full disk can fail a lookup on one rank alone. Lookups in memory are not worth an exchange to hear of.
        uses_files = any(group.kind.kernel is ComputeKernel.KEY_VALUE for group in routing.groups)
        self.guard: Guard = replicas.everyone.together if uses_files else nullcontext
        self.averager = Averager(lookups, job, replicas.across, self.guard, context, steps) if averages(job) else None
        self.records = [self.averager.touched] if self.averager else []

    @property
    def has_drifted(self) -> bool:
        """Whether the replicas have trained since they were last averaged."""
        return self.averager is not None and self.averager.steps > 0

    def sync(self) -> None:
        if self.averager is not None and self.has_drifted:
            with self.scheduler.phase(_REPLICA_SYNC):
                self.averager.average(self.buffers)

    def retire(self, keep: Collection[Lookup]) -> None:
        """Closes the other lookups. Outputs that a caller still has must not keep their memory alive."""
        retired = [lookup for lookup in self.lookups.values() if lookup not in keep]
        self.is_retired, self.lookups, self.buffers = True, {}, Buffers(self.context.device)
        self.averager, self.records, self.locator = None, [], Locator(self.routing, {}, self.ranks, self.context.device)
        for lookup in retired:
            lookup.close()
