"""The module that runs a plan."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms import Join, Joinable, JoinHook

from optplan.analysis.difference import PlanDiff, diff
from optplan.models.common.enums import DataType
from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.models.common.text_files import FilePath
from optplan.models.common.validation import whole_number
from optplan.models.step.phases import PhaseKey, Stage
from optplan.plan import Plan
from optplan.published.folder import Folder
from optplan.result.priced_plan import require_plan
from optplan.runtime.agreement import require_agreement
from optplan.runtime.comm.devices import choose_device
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.replicas import Replicas
from optplan.runtime.comm.timer import PhaseTimer
from optplan.runtime.comm.watchdog import Watchdog
from optplan.runtime.inputs.input_dist import BadBatch
from optplan.runtime.lookups.base import Context, Lookup
from optplan.runtime.lookups.kernels import make_lookup
from optplan.runtime.lookups.raw.stats import IdStats
from optplan.runtime.lookups.table_settings import TableSettings, checked_betas, checked_eps, checked_patterns
from optplan.runtime.publish.publisher import Publisher
from optplan.runtime.publish.sharded_loading import ShardedFollower
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.routing.named_outputs import checked_concatenations
from optplan.runtime.routing.routing import Routing
from optplan.runtime.state import table_state
from optplan.runtime.state.blocks import LocalTable
from optplan.runtime.state.lone_loads import LoneLoads
from optplan.runtime.state.optimizer_state import hold_table_state
from optplan.runtime.state.raw.arrange import arrange, fill
from optplan.runtime.state.raw.live import LiveSource
from optplan.runtime.state.raw.table import RawTable
from optplan.runtime.state.reshard import Move, recut_tables
from optplan.runtime.state.rows import RowAccess
from optplan.runtime.state.table_module import TableModule, add_at, module_of
from optplan.runtime.step.join import Shadow, adapt_join
from optplan.runtime.step.prefetch import Prefetcher
from optplan.runtime.step.runner import StepRunner
from optplan.runtime.step.step import Step
from optplan.runtime.training.optimizers import FusedOptimizer
from optplan.runtime.training.parameters import TableParameter
from optplan.runtime.training.trainer import Trainer

if TYPE_CHECKING:
    from optplan.runtime.lookups.cache import Counters

_INPUT_DIST = PhaseKey(Stage.INPUT_DIST)


class ShardedEmbeddings(torch.nn.Module, Joinable):
    """A plan's tables, spread over the ranks of a process group. Every rank must make the same calls.

    Each table has a parameter, at `embedding_bags.NAME.weight` or `embeddings.NAME.weight`. The torch optimizer that
    holds it steps the table by the mean of the ranks' gradients, unless the table has a rate.

    Args:
        learning_rate: If it is given, backward steps the tables by the plan's optimizer, and others pass over them.
        weights: Whole tables to start from, by name. A rank reads only its shards, so they may be memory-mapped.
        per_table: Settings by a table's name or a glob. Field by field, a later glob wins, and a name wins over all.
        concatenate: Lists of pooled outputs, by any names. Each list comes as one `[samples, total width]` tensor.
        compact: Sequence features or outputs that come as `CompactRows`. By default, those of the compact tables.
        storage_dir: Where `key_value` tables keep their rows.
        process_group: By default the default group, or none for one rank.
        device: By default the current GPU, if the plan is for CUDA and the group can reach one, and else the CPU.
        seed: The seed of the default weights, which are the same under every plan.
        eps: What Adagrad and Adam add to their denominators, where backward steps the tables.
        betas: The decay rates of Adam's two moments, likewise.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        plan: Plan,
        learning_rate: float | None = None,
        *,
        weights: Mapping[str, Tensor | np.ndarray] | None = None,
        per_table: Mapping[str, TableSettings] | None = None,
        concatenate: Mapping[str, Sequence[str]] | None = None,
        compact: Sequence[str] | None = None,
        storage_dir: FilePath | None = None,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        seed: int = 0,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        super().__init__()
        Joinable.__init__(self)
        ranks = self._ranks = Ranks(process_group)
        self._id_ranks, self._step_ranks = Ranks(process_group), Ranks(process_group)
        self._groups: dict[int, tuple[Replicas, Replicas]] = {}  # the same two, for each number of replicas
        self._name = ranks.share(f"optplan-{secrets.token_hex(8)}")
        weights = {} if weights is None else weights
        with ranks.together():
            require_plan("plan", plan)
            self._per_table = checked_patterns({} if per_table is None else per_table, plan.job)
            self._concatenate = checked_concatenations({} if concatenate is None else concatenate)
        settings = {"learning_rate": learning_rate, "seed": seed, "eps": eps, "betas": betas}
        require_agreement(plan, settings | {"per_table": self._per_table}, ranks)
        given = table_state.check_weights(plan, weights, ranks)
        with ranks.together():
            fused_optimizer = FusedOptimizer(checked_eps(eps), checked_betas(betas))
            if learning_rate is not None:
                fused_optimizer.set_rate(learning_rate)
            self._context = Context(
                choose_device(plan.job.topology.device, device, ranks),
                ranks.rank,
                whole_number("seed", seed, -(2**63), 2**64),
                None if storage_dir is None else Path(storage_dir).absolute(),
            )
        self._compact, self._watchdog = compact, Watchdog(ranks, self._name)
        with ExitStack() as on_failure:
            on_failure.callback(self._close_groups)
            # Ids and the rest of a step each get a process group of their own. NCCL's take memory, and so wait for the
            # first prefetch or `Join`.
            if self.device.type == "cpu":
                self._id_ranks.isolate(f"{self._name}-ids", self.device)
                self._step_ranks.isolate(self._name, self.device)
            runner = self._build(plan, {}, dict.fromkeys(plan, 0), on_failure)
            held = table_state.held_shards(runner.lookups.values())
            with ranks.together():
                table_state.initialize(held, weights)
            table_state.start_from_first_copy(plan, held, given, runner.replicas)
            on_failure.pop_all()
        self._prefetcher = Prefetcher(f"{self._name}-ids", self.device)
        self._trainer = Trainer(self, fused_optimizer, on_adoption=hold_table_state)
        self.loads, self.lone_loads = 0, LoneLoads(ranks, self._name)
        self._local_tables: dict[str, LocalTable] = {}
        self._raw_tables: dict[str, RawTable] = {}
        self._publisher, self._follower = Publisher(), cast(ShardedFollower | None, None)
        self.table_modules: dict[str, TableModule] = {}
        self._attach(runner)
        adapt_join()

    @property
    def plan(self) -> Plan:
        return self._runner.routing.plan

    @property
    def device(self) -> torch.device:
        return self._context.device

    @property
    def ranks(self) -> Ranks:
        return self._ranks

    @property
    def lookups(self) -> tuple[Lookup, ...]:
        """This rank's groups of shards, each behind one TBE."""
        return tuple(self._runner.lookups.values())

    @property
    def table_parameters(self) -> dict[str, TableParameter]:
        """The parameter that stands for each table, by the table's name."""
        return self._trainer.parameters

    @property
    def fused_optimizer(self) -> FusedOptimizer:
        """A torch optimizer for schedulers, with the rate of every table that backward steps."""
        return self._trainer.fused_optimizer

    @property
    def learning_rate(self) -> float | None:
        """The rate of the tables that have none of their own. Once there is one, backward steps all tables.

        It may be set at any time. A step uses the rate that was set at its forward.
        """
        return self.fused_optimizer.rate()

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.set_learning_rate(value)

    def set_learning_rate(self, value: float, module: str | None = None) -> None:
        """Sets `learning_rate`, or does so for the tables of one module."""
        self._trainer.set_learning_rate(value, module)

    @torch._disable_dynamo
    def forward(self, batch: Any) -> dict[str, Any]:
        """Looks up a `Batch` or a `KeyedJaggedTensor`.

        Each feature gets an FP32 tensor of `[bags, dim]`, or of `[ids, dim]` from a sequence table. A feature that
        several tables read gets one from each, named `feature@table`. A bad batch raises `InvalidInput` on every rank.
        """
        return self.look_up(batch)

    @torch._disable_dynamo  # sizes depend on the data, so `torch.compile` breaks its graph here
    def look_up(self, batch: Any, tables: Collection[str] | None = None) -> dict[str, Any]:
        """A forward of only these tables. The batch needs only their features, and gets only their outputs."""
        if torch.is_inference_mode_enabled():  # in which FBGEMM's CPU kernels cannot be reached
            with torch.inference_mode(False), torch.no_grad():
                return self.look_up(batch, tables)
        runner, chosen = self._open_runner(), None if tables is None else frozenset(tables)
        if self.is_joining:
            Join.notify_join_context(self)
        outputs = self._trainer.look_up(partial(self._start_step, batch, chosen), tables)
        if chosen is None:
            return outputs
        return {key: each for key, each in outputs.items() if all(t.name in chosen for t in runner.output_tables[key])}

    @torch._disable_dynamo
    @torch.inference_mode(False)
    def prefetch(self, batch: Any, tables: Collection[str] | None = None) -> None:
        """Starts to distribute the batch of the next `forward` or `look_up`, which reports any fault in it."""
        self._prefetcher.start(self._open_runner(), batch, None if tables is None else frozenset(tables))

    def join_hook(self, divide_by_initial_world_size: bool = True, **_: Any) -> JoinHook:
        """Is called by `Join`, within which ranks may have different numbers of batches."""
        if not divide_by_initial_world_size:
            raise InvalidInput("the tables' gradients are divided by all ranks; keep divide_by_initial_world_size=True")
        runner = self._open_runner()
        if self._ranks.size == 1:
            return JoinHook()
        self._prefetcher.wait()
        self._prefetcher.isolate(runner)
        self._step_ranks.isolate(self._name, self.device)
        self._prefetcher.is_uneven = True
        trainer = self._trainer
        trainer.shadow = Shadow(runner, trainer.kept, self._start_step, trainer.apply, trainer.follow)
        return trainer.shadow

    @property
    def is_joining(self) -> bool:
        """Whether this rank is within the block of a `Join`."""
        return self._trainer.shadow is not None and self._trainer.shadow.is_announcing

    @property
    def join_parts(self) -> list["ShardedEmbeddings"]:
        return [self]

    @property
    def join_device(self) -> torch.device:
        return self.device

    @property
    def join_process_group(self) -> dist.ProcessGroup | None:
        return self._ranks.group

    @torch.inference_mode(False)
    def sync(self) -> None:
        """Averages the replicas' weights and optimizer state now, and counts `sync_every` steps from here."""
        self._prefetcher.wait()
        self._open_runner().sync()

    def full_weight(self, table: str) -> Tensor:
        """A copy of a whole table, on every rank: the mean of any replicas. Integer tables come back as FP32."""
        return self._gather(table, 0)

    def full_optimizer_state(self, table: str) -> dict[str, Tensor]:
        """Copies of a whole table's state, on every rank. Row-wise Adagrad's has a column for each column shard."""
        self.plan.job.table(table)  # a wrong name is an error even where there is no state
        names = table_state.state_names(self.plan, table)
        return {name: self._gather(table, part) for part, name in enumerate(names, 1)}

    @torch.inference_mode(False)
    def read_rows(self, table: str, ids: Tensor | Sequence[int]) -> Tensor:
        """Copies of these ids' rows, and zeros for a raw id that has none. Every rank calls it, with any ids."""
        return self._row_access(table).read(ids)

    @torch.inference_mode(False)
    def write_rows(self, table: str, ids: Tensor | Sequence[int], values: Tensor | np.ndarray) -> None:
        """Sets these ids' weights, and admits the raw ones at once. Every rank calls it, with any ids.

        Of several values for one id, the last of the last rank wins.
        """
        self._row_access(table).write(ids, values)

    def id_stats(self, table: str) -> IdStats:
        """What has become of a table's raw ids so far, over all ranks. Every rank must call it."""
        return sum(self._ranks.gather(self.raw_table(table).stats()), IdStats())

    def save(
        self, path: FilePath, extra: dict[str, Any] | None = None, *, tables: Collection[str] | None = None
    ) -> None:
        """Writes a checkpoint to a folder that all ranks share. Until it is complete, the last one there stays usable.

        `extra` is any other state, as values, state dicts, or objects that have a `state_dict`. Replicas are averaged
        first. `tables` names those to save, by default all.
        """
        from optplan.runtime.state.checkpoint.model_state import RuntimeState
        from optplan.runtime.state.checkpoint.save import save  # torch's part takes a second to import

        save(Path(path), RuntimeState(self, has_only_tables=True, tables=tables), extra)

    def load(
        self,
        path: FilePath,
        extra: dict[str, Any] | None = None,
        *,
        weights_only: bool = False,
        tables: Collection[str] | None = None,
        grow: bool = False,
        drop_coldest: bool = False,
    ) -> None:
        """Reads a checkpoint that was saved under any plan and world size, and fills `extra` in place.

        With `weights_only`, the optimizer starts anew and keeps its learning rate. With `grow`, an ordinary table may
        have more rows than were saved. With `drop_coldest`, one of raw ids drops those that it has no room for.
        `tables` names those to load.
        """
        from optplan.runtime.state.checkpoint.load import load
        from optplan.runtime.state.checkpoint.model_state import RuntimeState

        state = RuntimeState(self, has_only_tables=True, tables=tables)
        if weights_only or self.plan.job.inference:
            load(Path(path), state, extra, optimizer_key=None, restarts=True, grow=grow, drop_coldest=drop_coldest)
        else:
            load(Path(path), state, extra, grow=grow, drop_coldest=drop_coldest)

    @torch.inference_mode(False)
    def publish(
        self,
        folder: FilePath,
        dtype: DataType | str = "int8",
        full: bool = False,
        keep: int | None = None,
        *,
        dense: Mapping[str, Tensor] | None = None,
        concatenate: Mapping[str, Sequence[str]] | None = None,
    ) -> int:
        """Writes a version for `optplan.serving.Tables` to a folder that all ranks share, and returns its number.

        After the first it has only the rows that have changed. Replicas are averaged first.

        Args:
            keep: The most versions that the folder may have. A full one is written whenever that needs it.
            dense: Other weights to go with the version, such as the dense model's `state_dict()`.
            concatenate: What a server concatenates unless it is told otherwise. By default what this module does.
        """
        if self.is_joining:
            raise OptplanError("a rank that has joined would not take part in publish; call it after the Join block")
        self.sync()
        lists = self._concatenate if concatenate is None else checked_concatenations(concatenate)
        outputs = {"concatenate": lists, "compact": self._runner.compact_keys}
        return self._publisher.publish(self._runner, folder, dtype, full, keep, dense, outputs, self.loads > 0)

    def refresh(self, folder: FilePath) -> int:
        """Brings the tables of an inference plan to a published folder's newest version, and returns its number."""
        self._prefetcher.wait()
        runner = self._open_runner()
        if not self.plan.job.inference:
            raise InvalidInput("refresh needs a plan with inference=True; to go on training, load a checkpoint")
        if not self._follower or self._follower.folder.path != Folder(folder).path:
            self._follower = ShardedFollower(Folder(folder), runner, self.raw_table)
        self._publisher.start_over()
        return self._follower.catch_up()

    @property
    def version(self) -> int | None:
        """The published version that `refresh` has brought, if any."""
        return self._follower.index.version if self._follower and self._follower.index else None

    @property
    def dense(self) -> dict[str, Tensor]:
        """The other weights that were published with that version."""
        return self._follower.dense if self._follower else {}

    def local_table(self, table: str) -> LocalTable:
        """What this rank holds of a table, which yields and takes blocks of rows. It needs no other rank."""
        self._prefetcher.wait()
        lookups = self._open_runner().lookups
        self._local_tables = self._local_tables or table_state.local_tables(self.plan, lookups.values(), self._context)
        return self._local_tables[table]

    def raw_table(self, table: str) -> RawTable:
        """What this rank knows of a table's raw ids. It needs no other rank."""
        if not self.plan.job.table(table).is_raw:
            raise InvalidInput(f"table {table!r} has no raw ids")
        runner = self._open_runner()
        self._raw_tables = self._raw_tables or self._raw_tables_of(runner)
        return self._raw_tables[table]

    def drift(self, table: str) -> int:
        """How many updates the replicas of a table have had since they were last averaged."""
        return self._runner.averager.updates[table] if self._runner.averager else 0

    def note_load(self, table: str, drift: int) -> None:
        """Is called when a table has been loaded, with the `drift` that it had."""
        self.loads += 1
        self._forget_versions()
        self.lone_loads.note()
        if self.plan.job.table(table).is_raw:  # a kept gradient is for slots that now have other ids
            self._trainer.forget([table])
        if self._runner.averager:
            self._runner.averager.resume(table, drift)

    @torch.inference_mode(False)
    def reshard(self, plan: Plan) -> PlanDiff:
        """Switches to another plan for the same ranks, and sends only the transfers of the diff that it returns.

        A lookup that changes is built beside the old one, so a failure leaves the old plan running. Replicas are
        averaged first.
        """
        old, old_shards = self._open_runner(), self._held()
        require_agreement(plan, {}, self._ranks)
        with self._ranks.together():
            if self._trainer.awaits_step:
                raise OptplanError("the tables have gradients that no step has used; reshard after optimizer.step()")
        self._prefetcher.drop()
        self.sync()
        change, states = diff(self.plan, plan), partial(table_state.optimizer_of, self.plan)
        is_same = {name: name in self.plan and states(name) is table_state.optimizer_of(plan, name) for name in plan}
        recut = recut_tables(self.plan, plan)
        reusable = {kind: lookup for kind, lookup in old.lookups.items() if not (kind.is_raw and recut)}
        with ExitStack() as on_failure:
            runner = self._build(plan, reusable, {n: old.steps[n] if is_same[n] else 0 for n in plan}, on_failure)
            built = [lookup for lookup in runner.lookups.values() if lookup not in self.lookups]
            Move(change, old_shards, table_state.held_shards(built), self._ranks, self._context, recut).run()
            for name, target in self._raw_tables_of(runner).items():
                if name in self.plan:
                    source = LiveSource(
                        self.raw_table(name), self.local_table(name), is_same[name], self._ranks, self.device
                    )
                    fill(target, source, arrange(target, source, self._ranks, drop_coldest=False))
            on_failure.pop_all()
        runner.scheduler = old.scheduler
        self._attach(runner)
        old.retire(keep=self.lookups)
        return change

    @contextmanager
    def timed(self) -> Iterator[PhaseTimer]:
        """Times each phase of the steps within. They are slower for it, since their phases no longer overlap."""
        timer = PhaseTimer(self._ranks, self.device)
        previous, self._runner.scheduler = self._runner.scheduler, timer
        try:
            yield timer
        finally:
            self._runner.scheduler = previous

    def cache_counters(self) -> "dict[str, Counters]":
        """The hits, misses and bytes moved so far by this rank's shards of each `key_value` table."""
        from optplan.runtime.lookups.cache import cache_counters

        self._prefetcher.wait()
        return cache_counters(self.lookups)

    def flush(self) -> None:
        """Writes cached rows back to where their tables live."""
        self._prefetcher.wait()
        for lookup in self.lookups:
            lookup.flush()

    def close(self) -> None:
        """Releases the tables' memory and files."""
        if self._prefetcher.is_busy:  # it may be waiting for ranks that will never come
            self._watchdog.abort()
        self._prefetcher.drop()
        self._trainer.forget(self.plan)
        self._forget_versions()
        self._runner.retire(keep=())
        self._local_tables, self._raw_tables = {}, {}
        self._close_groups()

    def extra_repr(self) -> str:
        return f"{len(self.plan.placements)} tables, rank {self._ranks.rank} of {self._ranks.size}, on {self.device}"

    def __getstate__(self) -> NoReturn:
        raise OptplanError("sharded embedding tables cannot be pickled or copied; use save() and load()")

    @property
    def _runner(self) -> StepRunner:
        return self._trainer.runner

    def _forget_versions(self) -> None:
        """The tables no longer follow from the last version that was published or served."""
        self._publisher.start_over()
        self._follower = None

    def _attach(self, runner: StepRunner) -> None:
        self._forget_versions()
        self._trainer.attach(runner, self._per_table)
        old, self.table_modules = self.table_modules, {}
        self._local_tables, self._raw_tables = {}, {}
        self._modules.clear()
        for name, parameter in self.table_parameters.items():
            self.table_modules[name] = old.get(name) or module_of(parameter)
            folder = "embeddings" if parameter.table.is_sequence else "embedding_bags"
            add_at(self, f"{folder}.{name}", self.table_modules[name])

    def _build(
        self, plan: Plan, reusable: Mapping[LookupKind, Lookup], steps: dict[str, int], on_failure: ExitStack
    ) -> StepRunner:
        """Fails on every rank if it fails on one."""
        context, count = self._context, plan.replicas
        if count not in self._groups:
            self._groups[count] = (
                Replicas.of(self._step_ranks, count, f"{self._name}-{count}", context.device),
                Replicas.of(self._id_ranks, count, f"{self._name}-ids-{count}", context.device),
            )
            self._watchdog.groups += chain(*self._groups[count])
        with self._ranks.together():
            routing, lookups = Routing(plan, self._groups[count][0].within.rank, self._per_table), {}
            for kind in routing.held:
                shards = routing.shards_of(kind)
                if kind in reusable and reusable[kind].shards == shards:
                    lookups[kind] = reusable[kind]
                else:
                    lookups[kind] = make_lookup(kind.kernel, shards, context, kind.settings)
                    on_failure.callback(lookups[kind].close)
            return StepRunner(
                routing, lookups, self._concatenate, *self._groups[count], context, steps, self._watchdog, self._compact
            )

    def _close_groups(self) -> None:
        self._watchdog.stop()
        for ranks in (self._id_ranks, self._step_ranks, *self._watchdog.groups):
            ranks.close()

    def _start_step(self, batch: Any, tables: frozenset[str] | None = None) -> Step:
        with self._runner.scheduler.phase(_INPUT_DIST):
            inputs = self._prefetcher.take(self._runner, batch, tables)
        if isinstance(inputs, BadBatch):
            raise self._step_ranks.first_error(inputs.error) or OptplanError("another rank refused its batch")
        self.lone_loads.check()
        # Within a `Join`, a rank may have no next batch, and would not take part in a prefetch during backward.
        return Step(self._runner, inputs, None if self._trainer.shadow else self._prefetcher.advance)

    def _open_runner(self) -> StepRunner:
        if self._trainer.shadow is not None and not self.is_joining:
            self._trainer.shadow.wait()
            self._trainer.shadow, self._prefetcher.is_uneven = None, False
        if self._runner.is_retired:
            raise OptplanError("these embeddings are closed")
        return self._runner

    def _held(self) -> dict[str, list[table_state.HeldShard]]:
        self._prefetcher.wait()
        return table_state.held_shards(self._open_runner().lookups.values())

    def _row_access(self, table: str) -> RowAccess:
        with self._ranks.together():
            raw = self.raw_table(table) if self.plan.job.table(table).is_raw else None
        return RowAccess(table, self._open_runner(), self._held()[table], raw)

    def _raw_tables_of(self, runner: StepRunner) -> dict[str, RawTable]:
        held, drop = table_state.held_shards(runner.lookups.values()), self._prefetcher.drop
        return {name: RawTable(name, runner, held[name], drop) for name in runner.locator.tables}

    def _gather(self, table: str, part: int) -> Tensor:
        held, replicas = self._held()[table], self._runner.replicas
        whole = table_state.gather_table(self.plan, table, part, held, replicas, self._context)
        if self._runner.has_drifted:
            table_state.average_over(whole, replicas.across)
        return whole
