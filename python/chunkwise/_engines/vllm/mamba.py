"""Mamba-2, and LFM's gated convolution."""

from typing import Any

from torch import Tensor

from chunkwise._arguments import Gate
from chunkwise._attention import linear_attention
from chunkwise._conv import causal_conv
from chunkwise._engines.vllm.layer import SILU, Layer
from chunkwise._engines.vllm.rows import Rows, mamba_rows


class Mamba2(Layer):
    """Nemotron-H, Granite 4, Falcon-H1 and the other models with Mamba-2."""

    def unsupported(self, config: Any) -> str | None:
        if self.activation not in SILU:
            return f"its convolution has the activation {self.activation}"
        return super().unsupported(config)

    def sizes(self) -> dict[str, Any]:
        return dict(
            variant="mamba2",
            key_heads=self.n_groups // self.tp_size,
            value_heads=self.tped_dt_size,
            key_dim=self.ssm_state_size,
            value_dim=self.head_dim,
            conv_width=self.conv_kernel_size,
            state_dtype=self.get_state_dtype()[1],
            operations=("causal_conv", "linear_attention"),
        )

    def split(self, metadata: Any) -> list[Rows]:
        return mamba_rows(metadata, metadata.checkpoint_meta)

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        channels, heads = self.tped_conv_size, self.tped_dt_size
        # The output's gate comes first, if it is in this projection at all.
        x, dt = projected_states[:, -channels - heads :].split([channels, heads], 1)
        weight, out = self.conv1d.weight.squeeze(1), output.unflatten(1, (heads, -1))
        # vLLM keeps `-exp(A_log)`. A stored logarithm would miss an update of the weights.
        gate = Gate(self.A.neg().log_(), self.dt_bias, scales_values=True)
        for rows in self.step():
            mixed = rows.convolve(x, weight, self.conv1d.bias, self.conv_states())
            values = self.tped_intermediate_size
            k, q = mixed[:, :, values:].unflatten(2, (2, -1, self.ssm_state_size)).unbind(2)
            linear_attention(
                q,
                k,
                mixed[:, :, :values].unflatten(2, (heads, -1)),
                log_decay=rows.take(dt),
                scale=1.0,
                gate=gate,
                skip=self.D,
                cu_seqlens=rows.offsets,
                state=rows.pool(self.states()),
                out=rows.target(out),
            )


class ShortConv(Layer):
    """LFM."""

    def sizes(self) -> dict[str, Any]:
        options = dict(conv_activation=None, conv_gated=True, operations=("causal_conv",))
        return dict(options, conv_width=self.L_cache)

    def split(self, metadata: Any) -> list[Rows]:
        return mamba_rows(metadata, metadata.checkpoint)

    def forward_cuda(self, hidden_states: Tensor, output: Tensor) -> None:
        input_gate, output_gate, x = self.in_proj(hidden_states)[0].chunk(3, -1)
        y = x.new_empty(x.shape)
        for rows in self.step():
            causal_conv(
                rows.take(x),
                self.conv.weight.squeeze(1),
                self.conv.bias,
                cu_seqlens=rows.offsets,
                state=rows.conv_pool(self.conv_states(), self.L_cache),
                out=rows.target(y),
                input_gate=rows.take(input_gate),
                output_gate=rows.take(output_gate),
                accepted=rows.accepted,
            )
        output[: len(y)] = self.out_proj(y)[0]


LAYERS: dict[str, type[Layer]] = {
    "model_executor.layers.mamba.mamba_mixer2.MambaMixer2": Mamba2,
    "model_executor.layers.mamba.short_conv.ShortConv": ShortConv,
}
