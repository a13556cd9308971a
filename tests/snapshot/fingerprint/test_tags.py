"""Changes to our own classes that must leave stored snapshots where they are."""

from dataclasses import field, make_dataclass
from functools import cached_property

import pytest

import pipeline
from pipeline.engine.fields import ADDED, SETTING
from pipeline.snapshot.fingerprint import tags
from pipeline.snapshot.fingerprint.digest import Fingerprint


def fingerprint(value):
    digest = Fingerprint()
    digest.add(value)
    return digest.hexdigest()


def later_version(instance, monkeypatch, name=None, **values):
    """The instance, of a class that has moved and has gained fields and attributes."""
    kind = type(instance)
    fields = [
        ("option", int, field(default=0, metadata=ADDED)),
        ("callback", object, field(default=print, metadata=SETTING)),
    ]
    extras = {"LIMIT": 7, "worked_out": cached_property(lambda self: 1)}
    later = make_dataclass(
        name or kind.__name__, fields, bases=(kind,), namespace=extras, frozen=True, repr=False
    )
    later.__module__ = "pipeline.errors"
    monkeypatch.setattr(pipeline.errors, later.__name__, later, raising=False)
    given = {name: getattr(instance, name) for name in kind.__dataclass_fields__}
    result = later(**{k: v for k, v in given.items() if k in vars(instance)} | values)
    assert result.worked_out
    return result


@pytest.fixture(params=["stage", "format"])
def original(request, testdata):
    pairs = pipeline.read_tsv(testdata / "sample.tsv", ["src", "tgt"])
    return pairs.take(3)._stage if request.param == "stage" else pairs._stage.format


def test_an_added_field_counts_only_away_from_its_default(original, monkeypatch):
    assert fingerprint(later_version(original, monkeypatch)) == fingerprint(original)
    assert fingerprint(later_version(original, monkeypatch, option=1)) != fingerprint(original)


def test_an_added_field_is_a_parameter_only_away_from_its_default(monkeypatch):
    stage = pipeline.from_arrays({"n": [1]}).take(3)._stage
    assert later_version(stage, monkeypatch).parameters() == {"count": 3}
    assert later_version(stage, monkeypatch, option=1).parameters() == {"count": 3, "option": 1}


def test_a_renamed_class_keeps_its_tag(original, monkeypatch):
    monkeypatch.setitem(tags._FIRST_NAMES, "Renamed", type(original).__name__)
    assert fingerprint(later_version(original, monkeypatch, "Renamed")) == fingerprint(original)
