import pytest

from pipeline import NestedMap


def nested():
    return NestedMap(tgt=NestedMap(ids=1), src={"b": [2, NestedMap(c=3)], "a": (4, 5)}, none=[])


def test_values_come_in_the_order_of_sorted_keys_and_a_tuple_is_one():
    items = [("src.a", (4, 5)), ("src.b[0]", 2), ("src.b[1].c", 3), ("tgt.ids", 1)]
    assert nested().FlattenItems() == items
    assert nested().Flatten() == [value for _, value in items]


def test_transform_and_pack_copy_the_structure():
    given = nested()
    changed = given.Transform(str)
    assert changed == {
        "tgt": {"ids": "1"},
        "src": {"b": ["2", {"c": "3"}], "a": "(4, 5)"},
        "none": [],
    }
    assert (type(changed), type(changed.src), changed.src["b"][1].c) == (NestedMap, dict, "3")
    assert changed.Pack(given.Flatten()) == given == nested()
    with pytest.raises(ValueError, match="needs 4 values"):
        given.Pack([1, 2, 3])


def test_filter_removes_only_the_containers_that_it_empties():
    assert nested().Filter(lambda value: value == 3) == {"src": {"b": [{"c": 3}]}, "none": []}
    nothing = NestedMap(a=NestedMap(b=1)).Filter(lambda value: False)
    assert (type(nothing), nothing) == (NestedMap, {})
