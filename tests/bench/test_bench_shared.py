"""The benchmark's shared prefix."""

from dataclasses import replace

from test_bench import entries, fake_bench, shrunk

from rapt.bench.cases import Measure, paged
from rapt.bench.inputs import make_inputs
from rapt.bench.results import Status
from rapt.bench.runner import run_case
from rapt.bench.suites import select_cases


def test_the_cascade_is_right():
    (case,) = select_cases(["shared-32k"])
    own = replace(case, shape=shrunk(case.shape), peers=("cascade",), measures=(Measure.DEVICE,))
    (result,) = run_case(own, fake_bench())
    assert entries(result)["cascade"].status is Status.OK


def test_requests_share_their_first_pages_and_no_others():
    shape = paged([(1, 64)] * 3, 2, 1, 8, shared_keys=32)
    table = make_inputs(shape, "cpu").page_table
    assert (table[:, :2] == table[0, :2]).all() and table.unique().tolist() == list(range(8))
    assert replace(shape, shared_keys=0).bytes_moved() - shape.bytes_moved() == 2 * 32 * 16 * 2
