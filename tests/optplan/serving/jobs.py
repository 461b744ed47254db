"""Trainers that publish, and what a server of theirs must give."""

import hashlib
from pathlib import Path

import torch

from optplan import Table
from optplan.published.folder import Folder
from optplan.runtime import Batch, CompactRows, ShardedEmbeddings
from optplan.serving import Tables
from tests.optplan.runtime.plans import batch_of, plan_of, random_weights
from tests.optplan.runtime.reference import this_rank

DTYPES = ("fp32", "fp16", "int8", "int4")
PAIR = [Table("user", 300, 16), Table("item", 200, 8, pooling="mean")]


def trainer(tables=PAIR, **options):
    return ShardedEmbeddings(
        plan_of(1, tables, "table_wise"), 0.1, weights=random_weights([t for t in tables if not t.is_raw]), **options
    )


def train(embeddings, seed, batch=None):
    outputs = embeddings(batch or batch_of(embeddings.plan.job.tables, 100 * seed + this_rank()))
    sum(getattr(each, "rows", each).sin().sum() for each in outputs.values()).backward()


def step_on(embeddings, **ids):
    train(embeddings, 0, Batch.from_bags({t.name: [ids.get(t.name, [])] for t in embeddings.plan.job.tables}))


def every_row(tables, raw_ids=()):
    """A batch with a bag for each row."""
    bags = {}
    for table in sorted(tables, key=lambda table: -table.rows):
        ids = raw_ids if table.is_raw else range(table.rows)
        bags |= {name: [[each] for each in ids] for name in table.feature_names}
    return Batch.from_bags(bags, weights={})


def contents(served, raw_ids=()):
    """Each table's rows, as lookups see them."""
    found = {}
    for table in served.tables:
        [found[table.name], *_] = served.look_up(every_row([table], raw_ids), [table.name]).values()
    return found


def assert_same(found, expected, tolerance=0):
    assert list(found) == list(expected)
    for key, value in expected.items():
        assert isinstance(found[key], CompactRows) == isinstance(value, CompactRows)
        ours, theirs = (x.rows[x.inverse] if isinstance(x, CompactRows) else x for x in (found[key], value))
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, msg=lambda text, k=key: f"{k}: {text}")


def assert_as_fresh(embeddings, served, folder, raw_ids=()):
    """The server has what a full version has, and that has the trainer's rows."""
    dtype = served.tables[0].dtype
    embeddings.publish(folder, dtype, full=True, keep=1)
    assert_same(contents(served, raw_ids), contents(Tables(folder), raw_ids))
    with torch.no_grad():
        trained = embeddings(batch := every_row(served.tables, raw_ids))
    assert_same(served(batch), trained, {"fp32": 0, "fp16": 2e-3, "int8": 0.03, "int4": 0.4}[dtype])


def newest(folder):
    return Folder(folder).index(Folder(folder).newest())


def rows_in(folder):
    return sum(part.rows for part in newest(folder).parts)


def digests(folder):
    paths = sorted(Path(folder).glob("*/*.safetensors"))
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
