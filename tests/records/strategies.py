"""Examples for Hypothesis to try."""

from hypothesis import strategies as st

DTYPES = {"ids": "int64", "idz": "int64", "scores": "float32", "wörter": "bytes"}
LIST_DTYPES = {"steps": "int64", "frames": "float32", "tags": "bytes"}

_VALUES = {
    "int64": st.integers(0, 40_000) | st.integers(-(2**63), 2**63 - 1),
    "float32": st.floats(width=32, allow_nan=False, allow_subnormal=False),
    "bytes": st.binary(max_size=8) | st.just(b"long" * 50),
}


def values(dtype):
    return st.lists(_VALUES[dtype], max_size=5)


contexts = st.fixed_dictionaries(
    {}, optional={name: st.tuples(st.just(kind), values(kind)) for name, kind in DTYPES.items()}
)
feature_lists = st.fixed_dictionaries(
    {},
    optional={
        name: st.tuples(st.just(kind), st.lists(values(kind), max_size=3))
        for name, kind in LIST_DTYPES.items()
    },
)
# A few records are parsed one by one, and many in step.
copies = st.sampled_from([1, 60])
