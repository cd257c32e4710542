"""Whatever offsets, lengths and page tables hold, no call leaves its tensors, hangs or harms a sound request.

The interpreter checks every address. On a GPU there are guards here, and the sanitizer in `test_memcheck.py`.
"""

import bounds
import calls
import checks
import gradients
import interpreter
import pytest
import torch
from drawn_calls import FORMS, PAGED, any_form, build, cases, restrided
from hypothesis import strategies as st
from properties import case_count, for_all, numbers
from test_properties import ON_A_GPU, dropout_gains, run_case

import rapt

METADATA = ("q_offsets", "kv_offsets", "q_lens", "kv_lens", "page_table")
OF_KEYS_ALONE = {"kv_lens", "page_table"}
WILD = (2**31 - 1, -1, 0, -(2**31), 2**30, 2**32 + 1, 2**63 - 1, -(2**63), 2**31)
# Which tensor, which of its requests, and what that then holds.
DAMAGES = st.lists(
    st.tuples(st.sampled_from(range(60)), st.sampled_from(range(60)), st.sampled_from(WILD) | numbers(-9, 400)),
    min_size=1,
    max_size=3,
)


def damaged(arguments, damages):
    """Returns the tensors that changed, and the (name, index) of each change."""
    names, changed, places = [name for name in METADATA if name in arguments], {}, []
    for which, index, value in damages:
        name = names[which % len(names)]
        good = arguments[name]
        if name not in changed:
            changed[name] = calls.strided_int64(good) if good.dtype == torch.int64 else good.clone()
        limits = torch.iinfo(good.dtype)
        changed[name][index % len(good)] = min(max(value, limits.min), limits.max)
        places.append((name, index % len(good)))
    return changed, places


def assert_damage_is_contained(backend, forms, longest, count):
    def is_contained(case, damages):
        call, options = build(case, backend.device)
        changed, places = damaged(call.arguments, damages)
        with bounds.enforced():
            out, lse, done = run_case(backend, case, call.replace(**changed), options)
        sound = sorted(set(range(len(case.lengths))) - {index for _, index in places})
        if sound and changed.keys() <= OF_KEYS_ALONE:
            if case.form.has("dropout"):
                options["gains"] = dropout_gains(case, backend.device)
            checks.assert_right(call, out, lse, only=sound, fewest_rows=32, peaked=case.is_peaked, **options)
            if done is not None:
                # A request with a wrong length reads its padding, which is NaN, but keeps that to its own rows.
                assert all(call.split(done.grads["q"])[index].isfinite().all() for index in sound)
                for name in "kv":
                    assert all(gradients.key_side(call).split(done.grads[name])[i].isfinite().all() for i in sound)

    for_all(is_contained, cases(forms, longest=longest), DAMAGES, count=count)


@pytest.mark.parametrize(("backend", "form"), [each for each in ON_A_GPU if each.values[1].storage != "dense"])
def test_each_compiled_form(backend, form):
    assert_damage_is_contained(backend, st.just(form), (300, 700), case_count(4, share=0.25 / len(FORMS)))


@pytest.mark.parametrize("storages", [PAGED, ("gaps", "varlen", "padded")], ids="-".join)
def test_any_form(cpu_backend, storages):
    forms = any_form(storages, most_heads=2)
    assert_damage_is_contained(
        cpu_backend, forms, (35, 130), case_count(4 if cpu_backend.interpreted else 25, share=0.1)
    )


def test_a_stale_plan_stays_inside_the_tensors(backend):
    """The metadata changes, and the caller forgets to refresh."""
    call = calls.paged(calls.random_sequences([(20, 20), (1, 70)], backend.device), tail=2)
    q, k_cache, v_cache, *metadata = call.arguments.values()
    plan = rapt.plan_paged(**call.arguments, causal=True, pipeline=backend.name)
    for value in (2**31 - 1, -(2**31)):
        out = checks.Guarded(q.shape, q.dtype, q.device)
        for tensor in metadata:
            tensor.fill_(value)
        with bounds.enforced():
            plan.run(q, k_cache[:2], v_cache[:2], out=out.tensor, return_lse=True)
        assert out.is_intact()


def written_by_definition(cache, rows, table, kv_lens, q_offsets, requests):
    """The cache after the writes of `requests`, as the documentation defines them."""
    (pages, page_size), cache = cache.shape[:2], cache.clone()
    for request in requests:
        start, end, kv_len = *q_offsets[request : request + 2], kv_lens[request]
        for token in range(start, end):
            position = kv_len - (end - token)
            if position >= 0 and kv_len <= len(table[request]) * page_size:
                if 0 <= (page := table[request][position // page_size]) < pages:
                    cache[page, position % page_size] = rows[token]
    return cache


def test_append_kv_writes_what_it_should_and_spares_other_requests(device):
    paged_forms = [form for form in FORMS if form.storage in PAGED and not form.has("latent")]
    forms = st.sampled_from(paged_forms[:3] if device.type == "cuda" else paged_forms)

    def holds(case, damages):
        call, _ = build(case._replace(form=case.form._replace(features="int64"), spare_page=-1), device)
        good = {name: call.arguments[name] for name in METADATA if name in call.arguments}
        # Any page in the pool may be another request's, and no kernel can tell: a wrong page lies outside it.
        changed, places = damaged(
            good, [(a, b, value + 1000 * (value >= 0) * (value < 1000)) for a, b, value in damages]
        )
        shape, dtype = call.arguments["k_cache"].shape, case.form.geometry.dtype
        new = [restrided(torch.randn(len(call.arguments["q"]), *shape[2:]).to(device, dtype), case.form) for _ in "kv"]
        before = torch.randn(shape).to(dtype)
        caches = [checks.Guarded.copy_of(before.to(device)) for _ in "kv"]
        with bounds.enforced():
            rapt.append_kv(*new, *(cache.tensor for cache in caches), **good | changed)

        table, kv_lens = ((good | changed)[name].tolist() for name in ("page_table", "kv_lens"))
        offsets = good["q_offsets"].tolist() if "q_offsets" in good else range(len(table) + 1)
        unbounded = {index - side for name, index in places if name == "q_offsets" for side in (0, 1)}
        for cache, rows in zip(caches, new, strict=True):
            found = cache.tensor.cpu()
            expected = written_by_definition(before, rows.cpu(), table, kv_lens, offsets, range(len(table)))
            right = (found == expected).flatten(2).all(2)
            if unbounded:  # any token may then be dropped, and the requests beside the offset may spoil their own pages
                right |= (found == before).flatten(2).all(2)
                right[[p for r in unbounded & set(range(len(table))) for p in table[r] if 0 <= p < shape[0]]] = True
            assert right.all() and cache.is_intact()

    usual = 12 if interpreter.ACTIVE else 25
    for_all(holds, cases(forms, longest=(18, 70)), st.just([]) | DAMAGES, count=case_count(usual, share=0.1))


@pytest.mark.parametrize("value", [2**32 + 1, -(2**32) + 1, 2**63 - 1])
def test_rapt_check_names_an_entry_that_would_wrap_in_32_bits(value, monkeypatch):
    call = calls.paged(calls.random_sequences([(2, 20), (3, 40)], "cpu"), fill=0)
    good = {name: tensor if tensor.is_floating_point() else tensor.long() for name, tensor in call.arguments.items()}
    q, *caches = (good[name] for name in ("q", "k_cache", "v_cache"))
    plan, new = rapt.plan_paged(**good), q[:, :2]
    metadata = {name: tensor for name, tensor in good.items() if name in METADATA}
    monkeypatch.setenv("RAPT_CHECK", "1")
    for name, entry in (("page_table", (1, 2)), ("kv_lens", (1,)), ("q_offsets", (1,))):
        sound, good[name][entry] = good[name][entry].item(), value
        for step in (
            lambda: rapt.paged_attention(**good),
            lambda: rapt.append_kv(new, new, *caches, **metadata),
            lambda: plan.run(q, *caches),
            plan.refresh,
        ):
            with pytest.raises(ValueError, match=rf"{name}\[{', '.join(map(str, entry))}\] is {value}"):
                step()
        good[name][entry] = sound


@pytest.mark.parametrize(
    ("indptr", "last_page_len", "lens", "message"),
    [
        ([0, 3, 1], [4, 4], [12, 0], r"indptr\[2\] is 1, below"),
        ([0, 2, 2**40], [4, 4], [8, 2**31 - 1], r"indptr\[2\] is 1099511627776"),
        ([0, 4, 4], [4, 4], [16, 0], "4 pages.*max_pages=3"),
        ([0, 2, 4], [4, 2**62], [8, 2**31 - 1], r"last_page_len\[1\]"),
    ],
)
def test_bad_compressed_rows_give_a_table_of_their_own_pages(indptr, last_page_len, lens, message, monkeypatch):
    csr = [torch.tensor(values) for values in (indptr, [5, 6, 2**32 + 7, 8], last_page_len)]
    table, kv_lens = rapt.page_table_from_csr(*csr, page_size=4, max_pages=3)
    assert set(table.flatten().tolist()) <= {0, 5, 6, 8, 2**31 - 1}
    assert kv_lens.tolist() == lens
    monkeypatch.setenv("RAPT_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        rapt.page_table_from_csr(*csr, page_size=4, max_pages=3)
