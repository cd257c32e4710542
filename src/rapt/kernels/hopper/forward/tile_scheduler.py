"""One warp walks the work list and posts each job in shared memory.

Finding a job takes about a microsecond of divisions or trips to memory, which no other warp can spare.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.mask import Sequence, inner_blocks
from rapt.kernels.common.params import Call
from rapt.kernels.common.tile_scheduler import NONE, DenseList, Job, Work, first_cursor, job_at
from rapt.kernels.gluon.pipeline import Channel, publish, wait_all_armed, wait_empty
from rapt.kernels.gluon.ptx import pinned, pinned_window
from rapt.kernels.gluon.smem_scalars import open_words, read_word, write_word

# A job stays posted until its output is stored, while the queries of the next two are fetched.
_STAGES = gl.constexpr(4)
_WORDS = gl.constexpr(16)
_INNER_WORD = gl.constexpr(12)
CONSUMER_ROWS = gl.constexpr(64)


@gluon.jit
def open_jobs() -> Channel:
    return open_words(_STAGES, _WORDS)


@gluon.jit
def post_jobs(call: Call, jobs: Channel, G: gl.constexpr) -> None:
    work, window = call.work, pinned_window(call)
    if call.work.dense is not None:
        work = Work(None, None, DenseList(*[pinned(field) for field in call.work.dense]))
    cursor = first_cursor(work)
    count = 0
    while cursor.index != NONE:
        job = job_at(work, cursor, window, G)
        words = (job.request, job.head, job.row, job.first_block, job.end_block, job.source, job.slot, job.next.index)
        words += job.sequence
        for row in gl.static_range(0, G.ROWS, CONSUMER_ROWS):
            words += inner_blocks(job.row + row, CONSUMER_ROWS, job.sequence, window, call.tree, G)
        if count == 0:
            wait_all_armed()
        wait_empty(jobs, count)
        for word in gl.static_range(len(words)):
            write_word(jobs, count, word, words[word])
        publish(jobs, count)
        cursor = job.next
        count += 1


@gluon.jit
def posted_job(jobs: Channel, count: gl.tensor) -> Job:
    """Its `next` is NONE for the last job. Unused fields cost nothing, so readers come back and hold no registers."""
    words = [read_word(jobs, count, word) for word in (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11)]
    sequence = Sequence(words[8], words[9], words[10], words[11])
    return Job(words[0], words[1], words[2], words[3], words[4], sequence, words[5], words[6], words[7])


@gluon.jit
def posted_inner_blocks(jobs: Channel, count: gl.tensor, WARPGROUP: gl.constexpr) -> gl.tuple:
    WORD: gl.constexpr = _INNER_WORD + 2 * WARPGROUP
    return read_word(jobs, count, WORD), read_word(jobs, count, WORD + 1)
