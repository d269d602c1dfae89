"""The training benchmark's baseline: the same model, from PyTorch's own layers."""

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechicl.config import Config
from mechicl.model.architecture import Weights, sinusoids, under
from mechicl.task.episodes import interleave
from mechicl.training.network import Network


class PlainModel(nn.Module):
    """It starts from the network's weights, and takes over its encoder."""

    positions: Tensor
    mask: Tensor

    def __init__(self, network: Network) -> None:
        super().__init__()
        weights = network.weights()
        self.config = network.config
        self.encoder = network.encoder
        self.embed = nn.Embedding.from_pretrained(weights["embed.W_E"].detach().clone(), freeze=False)
        config = self.config
        d_model = self.config.d_model
        self.blocks = nn.ModuleList(
            _block(under(f"blocks.{layer}.", weights), config) for layer in range(config.layers)
        )
        self.norm = nn.LayerNorm(d_model)
        self.unembed = nn.Linear(d_model, self.embed.num_embeddings)
        self.norm.load_state_dict({"weight": weights["ln_final.w"], "bias": weights["ln_final.b"]})
        self.unembed.load_state_dict({"weight": weights["unembed.W_U"].T, "bias": weights["unembed.b_U"]})
        self.register_buffer("positions", sinusoids(config.positions, d_model))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(config.positions))

    def forward(
        self, images: Float[Tensor, "n slot ..."], labels: Int[Tensor, "n slot"]
    ) -> Float[Tensor, "n position label"]:
        if self.config.joint:
            groups = len(images) // self.config.norm_episodes if self.config.norm_episodes else 0
            images = self.encoder(images.flatten(0, 1), groups).unflatten(0, images.shape[:2])
        x = interleave(images, self.embed(labels)) + self.positions
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.unembed(self.norm(x))


def _block(weights: Weights, config: Config) -> nn.TransformerEncoderLayer:
    block = nn.TransformerEncoderLayer(
        config.d_model,
        config.heads,
        config.mlp_width,
        dropout=0,
        activation=nn.GELU("tanh"),
        batch_first=True,
        norm_first=True,
    )
    matrices, biases = (torch.stack([weights[f"attn.{kind}_{part}"] for part in "QKV"]) for kind in "Wb")
    block.load_state_dict(
        {
            "self_attn.in_proj_weight": rearrange(matrices, "part head model d_head -> (part head d_head) model"),
            "self_attn.in_proj_bias": biases.flatten(),
            "self_attn.out_proj.weight": weights["attn.W_O"].flatten(0, 1).T,
            "self_attn.out_proj.bias": weights["attn.b_O"],
            "linear1.weight": weights["mlp.W_in"].T,
            "linear1.bias": weights["mlp.b_in"],
            "linear2.weight": weights["mlp.W_out"].T,
            "linear2.bias": weights["mlp.b_out"],
            "norm1.weight": weights["ln1.w"],
            "norm1.bias": weights["ln1.b"],
            "norm2.weight": weights["ln2.w"],
            "norm2.bias": weights["ln2.b"],
        }
    )
    return block
