"""Many processes' pages as one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from monitoring import assert_well_formed

from pdserve.admin.metrics import exposition

WORKER = """\
# HELP a_seconds How long.
# TYPE a_seconds histogram
a_seconds_bucket{le="1.0"} 1.0
a_seconds_bucket{le="+Inf"} 2.0
a_seconds_count 2.0
a_seconds_sum{} 3e-2 1700000000
# TYPE b gauge
b{x="1",} NaN
"""


def joined(**pages):
    page = exposition.Page()
    for worker, text in pages.items():
        page.take_in(text, {"worker": worker})
    return page.render()


@pytest.mark.slow  # it needs promtool
def test_a_family_has_one_heading_and_its_samples_stand_together():
    lines = joined(p=WORKER, d=WORKER).splitlines()
    assert lines[:2] == WORKER.splitlines()[:2]
    assert lines[6:] == [
        'a_seconds_bucket{worker="d",le="1.0"} 1.0',
        'a_seconds_bucket{worker="d",le="+Inf"} 2.0',
        'a_seconds_count{worker="d"} 2.0',
        'a_seconds_sum{worker="d"} 3e-2',
        "# TYPE b gauge",
        'b{worker="p",x="1"} NaN',
        'b{worker="d",x="1"} NaN',
    ]
    assert_well_formed(joined(p=WORKER, d=WORKER))


def test_a_label_of_theirs_gives_way_but_a_value_is_left_alone():
    theirs = r'm{worker="url",exported_worker="e",note="a,worker=\"b\"} 1",my_worker="c"} 1'
    assert joined(router=theirs).splitlines()[1] == (
        r'm{worker="router",exported_worker="e",note="a,worker=\"b\"} 1",my_worker="c",'
        r'exported_exported_worker="url"} 1'
    )


def test_what_would_fail_the_whole_scrape_is_left_out():
    broken = ["<html>", 'c{a="1} 1', r'c{a="\t"} 1', "c one", 'c{a="1"b="2"} 1', "c"]
    other_kind = "# TYPE b counter\nb 1"
    assert joined(p=WORKER, d="\n".join([*broken, other_kind])) == joined(p=WORKER)


@given(st.text())
def test_any_name_stays_one_label(name):
    page = exposition.Page()
    page.take_in('m{a="b"} 7', {"model": name})
    [(labels, number)] = exposition.samples(page.render(), "m")
    assert (list(labels), number) == (["model", "a"], 7)
