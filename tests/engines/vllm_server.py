"""Steps of a server, on copies of one layer with vLLM's kernels and with chunkwise's.

It stands in for vLLM's scheduler alone: it chooses the requests, their blocks and the accepted
drafts. vLLM's builders make the metadata from that, and its runner's code counts journal entries.
"""

import inspect
import itertools
import math
from dataclasses import dataclass, field

import torch
from interpreter import DEVICE
from vllm_layers import HIDDEN, build, building

# isort: split
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor
from vllm.v1.worker.replayssm_utils import ReplaySSMModelContext

COLUMNS = 12


@dataclass
class Request:
    computed: int = 0
    accepted: int = 1
    # The column of `blocks` that holds its state.
    column: int = 0
    blocks: dict = field(default_factory=dict)


@dataclass
class Row:
    """A request's part in a step. `keeps` makes it drafts, and `saves` stores a prefix."""

    request: Request
    tokens: int
    prompt: bool = False
    keeps: int | None = None
    saves: int | None = None


class Side:
    """Some layers of one cache group, whose pages hold any bytes at first."""

    def __init__(self, layers, spec, slots, table):
        self.layers, self.table = layers, table
        # vLLM pads a page to the size of its attention layers' pages.
        shape = len(layers), slots, 1, 1, math.ceil(spec.page_size_bytes / 1024) * 1024
        pages = torch.empty(shape, dtype=torch.int8, device=DEVICE)
        for layer, own in zip(layers, pages, strict=True):
            layer.bind_kv_cache(own)
            random = torch.Generator(DEVICE).manual_seed(2)
            for state in layer.kv_cache:
                state.copy_(torch.randn(state.shape, generator=random, device=DEVICE))
        self.runner = None
        if layers[0].use_replayssm_trackers:
            caching = layers[0].cache_config.enable_prefix_caching
            self.runner = ReplaySSMModelContext.create([(layers, spec, table)], len(table), caching)

    def forward(self, engine, metadata, x):
        by_layer = {layer.prefix: metadata for layer in self.layers}
        with set_forward_context(by_layer, engine), torch.inference_mode():
            return [call(layer, x) for layer in self.layers]


def call(layer, x):
    wanted = inspect.signature(layer.forward).parameters
    given = dict(positions=None, output=torch.zeros_like(x))
    result = layer(x, **{name: value for name, value in given.items() if name in wanted})
    return given["output"] if "output" in wanted else result


class Server:
    def __init__(self, kind, engine, *, heads, dim, slots=40, layers=(1, 2)):
        self.engine, self.caching = engine, engine.cache_config.enable_prefix_caching
        self.block = engine.cache_config.mamba_block_size
        self.replay = engine.cache_config.use_replayssm
        self.draft_blocks = 0 if self.replay else engine.num_speculative_tokens
        self.free = itertools.count(1)
        numbers = itertools.count()
        sides = [
            [
                build(kind, engine, next(numbers), stock=stock, heads=heads, dim=dim)
                for _ in range(n)
            ]
            for stock, n in zip((True, False), layers, strict=True)
        ]
        rows = engine.scheduler_config.max_num_seqs
        self.table = torch.zeros(rows, COLUMNS, dtype=torch.int32, device=DEVICE)
        self.starts = torch.zeros(rows + 1, dtype=torch.int32, device=DEVICE)
        self.lengths = torch.zeros(rows, dtype=torch.int32, device=DEVICE)
        with building(engine):
            self.spec = sides[0][0].get_kv_cache_spec(engine)
        builder = sides[0][0].get_attn_backend().get_builder_cls()
        self.builder = builder(self.spec, [sides[0][0].prefix], engine, torch.device(DEVICE))
        self.stock, self.ours = (Side(side, self.spec, slots, self.table) for side in sides)

    def layers(self):
        return self.stock.layers + self.ours.layers

    def slot(self, request, column):
        if column not in request.blocks:
            request.blocks[column] = next(self.free)
        return request.blocks[column]

    def fork(self, request, position):
        """A request that finds the first `position` tokens of another in the prefix cache."""
        column = position // self.block - 1
        return Request(position, column=column, blocks={column: request.blocks[column]})

    def move(self, request, column):
        """Copies a request's states to the block of its next step, by vLLM's rules."""
        skipped = request.accepted - 1
        source, target = self.slot(request, request.column), self.slot(request, column)
        for layer in self.layers() if request.computed else []:
            conv, *others = layer.kv_cache
            conv[target, : conv.shape[1] - skipped] = conv[source, skipped:].clone()
            for state in others:
                state[target] = state[
                    self.slot(request, request.column + skipped * (not self.replay))
                ]
        request.column, request.accepted = column, 1

    def schedule(self, rows, padding=0):
        """The metadata of a step. `padding` is the rows that a CUDA graph has beyond these."""
        table, checkpoints = torch.zeros(self.table.shape, dtype=torch.int32, device="cpu"), {}
        for n, row in enumerate(rows):
            request = row.request
            column = (request.computed + row.tokens - 1) // self.block if self.caching else 0
            if column != request.column:
                self.move(request, column)
            for ahead in range(1 + self.draft_blocks):
                self.slot(request, column + ahead)
            if row.saves:
                checkpoints[n] = (
                    row.saves - request.computed,
                    self.slot(request, row.saves // self.block - 1),
                )
            for column, slot in request.blocks.items():
                table[n, column] = slot

        def listed(values, pad, dtype=torch.int32):
            return torch.tensor([*values, *[pad] * padding], dtype=dtype, device="cpu")

        count, tokens = len(rows) + padding, listed((row.tokens for row in rows), 0)
        starts = torch.cat([tokens.new_zeros(1), tokens.cumsum(0, dtype=torch.int32)])
        lengths = tokens + listed((row.request.computed for row in rows), 0)
        common = CommonAttentionMetadata(
            query_start_loc=self.starts[: count + 1].copy_(starts),
            query_start_loc_cpu=starts,
            seq_lens=self.lengths[:count].copy_(lengths),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=count,
            num_actual_tokens=int(starts[-1]) + padding * int(tokens.max()),
            max_query_len=int(tokens.max()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self.table.copy_(table)[:count],
            slot_mapping=None,
            is_prefilling=listed((row.prompt for row in rows), False, torch.bool),
            mamba_prefill_checkpoints=checkpoints or None,
        )
        if self.caching and hasattr(self.builder, "mamba_aligned_state_indices"):
            self.builder.mamba_aligned_state_indices = mamba_get_block_table_tensor(
                common.block_table_tensor, common.seq_lens, self.spec, True, self.draft_blocks
            )
        drafts = {}
        if self.engine.num_speculative_tokens:
            counts = (-1 if row.keeps is None else row.tokens - 1 for row in rows)
            drafts["num_decode_draft_tokens_cpu"] = listed(counts, -1)
            drafts["num_accepted_tokens"] = listed((x.request.accepted for x in rows), 1).to(DEVICE)
        return self.builder.build(0, common, **drafts), common.num_actual_tokens

    def outcome(self, rows):
        """What vLLM's runner knows of a step once it has sampled."""

        def column(values, dtype=torch.int32):
            return torch.tensor(list(values), dtype=dtype, device=DEVICE)

        return dict(
            idx_mapping=None,
            query_metadata=column(row.tokens for row in rows),
            query_metadata_is_cumulative=False,
            num_computed_tokens=column(row.request.computed for row in rows),
            num_computed_is_post_step=False,
            num_accepted_tokens=column(row.keeps or 1 for row in rows),
            is_prefilling=column((row.keeps is None for row in rows), torch.bool),
            live_cols=column(row.request.column for row in rows) if self.caching else None,
            num_reqs=len(rows),
        )

    def commit(self, rows):
        for runner in filter(None, (self.stock.runner, self.ours.runner)):
            runner.postprocess(**self.outcome(rows))
        for row in rows:
            row.request.computed += row.keeps or row.tokens
            row.request.accepted = row.keeps or 1

    def step(self, *rows, padding=0, ours=None):
        """Runs a step on both sides, and requires the same outputs and caches.

        `ours` takes the place of an eager call of chunkwise's side.
        """
        metadata, tokens = self.schedule(rows, padding)
        x = torch.randn(tokens, HIDDEN, dtype=self.engine.model_config.dtype, device=DEVICE)
        [want] = self.stock.forward(self.engine, metadata, x)
        outputs = (ours or self.ours.forward)(self.engine, metadata, x)
        before = [row.request.computed for row in rows]
        self.commit(rows)
        lengths = [row.tokens for row in rows]
        for got in outputs:
            parts = (y[: sum(lengths)].split(lengths) for y in (got, want))
            for n, pair in enumerate(zip(*parts, strict=True)):
                self.require_close(f"the output of row {n}", *pair)
        for layer in self.ours.layers:
            self.compare_caches(layer.kv_cache, self.stock.layers[0].kv_cache, rows, before)

    def compare_caches(self, got, want, rows, before):
        # Slot 0 is null, and the columns after a row's last draft hold anything.
        reach = want[0].shape[1] - self.engine.num_speculative_tokens
        assert torch.equal(got[0][1:, :reach], want[0][1:, :reach])
        for row in filter(lambda row: row.keeps, rows):
            used = row.request.blocks[row.request.column], slice(reach + row.tokens - 1)
            assert torch.equal(got[0][used], want[0][used])
        slots = range(1, len(want[0]))
        if self.replay:
            # The two kinds of journal fold at different times, except for the prefix cache.
            slots = [row.request.blocks[row.request.column] for row in rows if row.prompt]
            for row, start in zip(rows, before, strict=True):
                ended = range(start // self.block, row.request.computed // self.block)
                slots += [row.request.blocks[n] for n in ended if n in row.request.blocks]
        for slot in slots if len(want) > 1 else []:
            self.require_close(f"the state in slot {slot}", got[1][slot], want[1][slot])

    def require_close(self, what, got, want):
        error = ((got.float() - want.float()).norm() / want.float().norm()).item()
        assert error < (2e-2 if self.engine.model_config.dtype == torch.bfloat16 else 4e-3), what
