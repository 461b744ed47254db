import gzip
import sys

import numpy as np
import pytest

from optplan import InvalidInput, Table
from optplan.profiling import Profiler, csv_samples, numpy_samples, parquet_samples

TABLES = [Table("user", 5000, 8), Table("items", 3000, 8)]
RNG = np.random.default_rng(0)
USERS = RNG.zipf(1.3, 1200) % 5000
ITEMS = [(RNG.zipf(1.2, length) % 3000).tolist() for length in RNG.integers(0, 5, len(USERS))]
LENGTHS = np.array([len(bag) for bag in ITEMS])
FLAT = np.array([row for bag in ITEMS for row in bag])
PADDED = np.array([bag + [-1] * (4 - len(bag)) for bag in ITEMS])


def read(*paths, tables=TABLES):
    profiler = Profiler(tables)
    profiler.read(*paths)
    return profiler.profile()


@pytest.fixture(scope="module")
def expected():
    profiler = Profiler(TABLES)
    profiler.add({"user": USERS, "items": (FLAT, LENGTHS)})
    return profiler.profile()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(csv_samples, "_CHUNK_CHARACTERS", 5000)
    monkeypatch.setattr(numpy_samples, "CHUNK_IDS", 700)
    monkeypatch.setattr(parquet_samples, "CHUNK_IDS", 700)


def text(header="label,user,items", line="1,{},{}".format, bag=lambda ids: "|".join(map(str, ids))):
    return "\n".join([header, *(line(user, bag(ids)) for user, ids in zip(USERS, ITEMS, strict=True))]) + "\n"


CSV_FILES = {
    "plain": text().encode(),
    "windows": text().replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": text().replace(",", "\t").encode("utf-16"),
    "semicolons": text().replace(",", ";").encode(),
    "gzip": gzip.compress(text().encode()),
    "title and blank lines": ("Samples of today\n\n" + text().replace("\n", "\n\n")).encode(),
    "comments and empty rows": text().replace("\n", "\n,,\n  \n#note\n# a, b, c\n", 9).encode(),
    "errors in another column": text(line="#N/A,{},{}".format).encode(),
    "spaces and capitals": text("Label, User , ITEMS", "1, {} , {}".format).encode(),
    "pandas": text(",user,items", '0,{}.0,"{}"'.format, str).encode(),
    "bags with spaces": text(bag=lambda ids: " ".join(map(str, ids)) or "NaN").encode(),
    "bags with commas": text(line='1,{},"{}"'.format, bag=lambda ids: ",".join(map(str, ids))).encode(),
    "text in another column": text(line='"caf\xe9,\n2",{},{}'.format).encode("cp1252"),
}


@pytest.mark.parametrize("name", CSV_FILES)
def test_csv_as_people_save_it(tmp_path, expected, name):
    (tmp_path / "samples.csv").write_bytes(CSV_FILES[name])

    assert read(tmp_path / "samples.csv") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", "no column that is named after a feature"),
        ("user,User\n1,2\n", "two columns for feature 'user'"),
        ("user,items\n1,2\n3,x7\n", "line 3: feature 'items' needs whole numbers.*'x7'"),
        ("user,items\n1.5,2\n", "line 2: feature 'user'"),
        ("user,items\n1.000,2\n", "line 2: feature 'user'"),
        ("user,items\n1.2E+03,2\n", "line 2: feature 'user'"),
        ("user,items\n1-2,2\n", "line 2: feature 'user'"),
        (f"user,items\n{2**64},2\n", "line 2: feature 'user'"),
        ('user,items\n7,2\n"1,234",2\n', "line 3: .*'1,234', which could be one id or several"),
        ("user,items\n1,2,3\n", "line 2: has 3 cells"),
        ("user,items\n1,2\n1", "line 3: has 1 cells"),
        ("user,items\n5000,2\n", "id 5000, but table 'user' has 5,000 rows"),
    ],
)
def test_a_bad_csv_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "bad.csv").write_text(content)

    with pytest.raises(InvalidInput, match=f"bad.csv: .*{message}"):
        read(tmp_path / "bad.csv")


def test_a_line_of_empty_features_is_a_sample(tmp_path):
    (tmp_path / "samples.csv").write_text("user,items\n" + "1,2|3\n,\n" * 1000)

    assert [table.pooling_factors for table in read(tmp_path / "samples.csv").tables] == [{"items": 1}, {"user": 0.5}]


ARRAYS = {
    "padded": {"user": USERS.astype(np.int32), "items": PADDED},
    "by columns": {"user": USERS[:, None].astype(">u2"), "items": np.asfortranarray(PADDED)},
    "floats": {"user": USERS.astype(float), "items": np.where(PADDED < 0, np.nan, PADDED)},
    "lengths": {"user": USERS, "items.values": FLAT, "items.lengths": LENGTHS, "labels": np.array(["a"])},
    "offsets": {"user": USERS, "items": FLAT, "items_offsets": np.append(0, LENGTHS.cumsum())},
}


@pytest.mark.parametrize("name", ARRAYS)
def test_numpy_archives_and_folders(tmp_path, expected, name):
    np.savez(tmp_path / "plain.npz", **ARRAYS[name])
    np.savez_compressed(tmp_path / "small.npz", **ARRAYS[name])
    (tmp_path / "arrays").mkdir()
    for key, array in ARRAYS[name].items():
        np.save(tmp_path / "arrays" / f"{key}.npy", array)

    assert [read(tmp_path / source) for source in ("plain.npz", "small.npz", "arrays")] == [expected] * 3


def test_the_files_of_an_only_feature_may_have_any_names_and_are_read_in_natural_order(tmp_path, expected):
    for index, part in enumerate(np.split(USERS, 12)):
        np.save(tmp_path / f"day_{index}.npy", part)
    (tmp_path / "_SUCCESS.csv").write_text("ignored")

    assert read(tmp_path, tables=TABLES[:1]).tables[0] == expected.by_name["user"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"user": np.array([[1], [2, 3]], object)}, "must be numbers"),
        ({"user_lengths": [1]}, "has lengths, but no ids"),
        ({"user": [1, 2, 3], "user_lengths": [1, 1]}, "leave 1 of its ids over"),
        ({"user": [1, 2, 3], "user_lengths": [2, 2]}, "does not match its bags"),
        ({"user": [1], "user_ids": [1]}, "keep one"),
        ({"arr_0": [1]}, "no column that is named after a feature"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)

    with pytest.raises(InvalidInput, match=f"bad.npz: .*{message}"):
        read(tmp_path / "bad.npz")


def write_parquet(path, kind="lists"):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {
        "lists": lambda: (USERS, ITEMS),
        "nulls": lambda: (
            USERS.astype(float),
            arrow.array([bag or None for bag in ITEMS], arrow.large_list(arrow.int32())),
        ),
        "fixed size": lambda: (
            arrow.array(USERS.astype(np.uint16)),
            arrow.array([bag + [None] * (4 - len(bag)) for bag in ITEMS], arrow.list_(arrow.int64(), 4)),
        ),
        "text": lambda: (arrow.array(USERS.astype(str)).dictionary_encode(), ["|".join(map(str, b)) for b in ITEMS]),
    }[kind]()
    table = arrow.table({"label": USERS / 7, "user": columns[0], "items": columns[1]})
    parquet.write_table(table, path, row_group_size=500)


@pytest.mark.parametrize("kind", ["lists", "nulls", "fixed size", "text"])
def test_parquet(tmp_path, expected, kind):
    write_parquet(tmp_path / "samples.parquet", kind)

    assert read(tmp_path / "samples.parquet") == expected


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "samples.parquet").write_bytes(b"PAR1")
    monkeypatch.setitem(sys.modules, "pyarrow", None)

    with pytest.raises(InvalidInput, match=r"pip install .*\[parquet\]"):
        read(tmp_path / "samples.parquet")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("user.npy", lambda path: np.save(path, USERS)),
        ("samples.npz", lambda path: np.savez(path, user=USERS)),
        ("samples.csv.gz", lambda path: path.write_bytes(CSV_FILES["gzip"])),
        ("samples.parquet", write_parquet),
    ],
)
def test_a_file_that_was_cut_short_is_refused(tmp_path, name, write):
    write(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])

    with pytest.raises(InvalidInput, match="damaged or cut short"):
        read(tmp_path / name)


def test_a_missing_file_or_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"absent\.csv: cannot read it"):
        read(tmp_path / "absent.csv")
    with pytest.raises(InvalidInput, match="holds no Parquet, CSV or NumPy file"):
        read(tmp_path)
