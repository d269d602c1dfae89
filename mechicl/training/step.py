"""One update of the weights: eager, compiled, or replayed as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.progress import say
from mechicl.training.fast.kernels.library import compile_kernels
from mechicl.training.freeze_and_decay import FreezeAndDecay
from mechicl.training.network import Network

_STEPS_BEFORE_CAPTURE = 3
_NEGLIGIBLE = 1e-25


def _fall_back(attempt: str, error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    say(f"Could not {attempt} ({cause}), so training goes on without, in the plain step.")


class Step:
    """Calling it takes one Adam step and adds the loss to ``loss_sum``. Nothing in it waits for the device."""

    def __init__(self, network: Network, device: torch.device, compile: bool) -> None:
        self.network = network
        self.device = device
        self.graphed = compile and device.type == "cuda"
        self.freeze_and_decay = FreezeAndDecay(network)
        tables = [table for table in (network.transformer.W_E, network.transformer.W_U) if table is not None]
        others = [p for p in network.parameters() if p.requires_grad and not any(p is table for table in tables)]
        # A graph replays with whatever a tensor holds, but would freeze a float.
        self.rates = [torch.zeros((), device=device) for _ in range(2)]
        self.optimizer = torch.optim.Adam(
            [{"params": others, "lr": self.rates[0]}, {"params": tables, "lr": self.rates[1]}],
            eps=network.config.adam_epsilon,
            fused=True,
            capturable=self.graphed,
        )
        self.loss_sum = torch.zeros((), device=device)
        self._loss: Callable[..., Tensor] = network.loss
        self.compiled = False
        self._wants_compiling = compile
        self._calls = 0
        self._side = torch.cuda.Stream(device) if self.graphed else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: tuple[Tensor, ...] = ()

    def __call__(
        self,
        images: Float[Tensor, "n slot ..."],
        labels: Int[Tensor, "n slot"],
        rate: float,
        *classes: Tensor,
        loss: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """``classes`` is for a clamped network. ``loss`` takes the logits, and replaces the cross-entropy."""
        batch: tuple[Tensor, ...] = images, labels, *classes
        self.rates[0].fill_(rate)
        self.rates[1].fill_(rate * self.network.config.label_rate_scale)
        if self.graphed:
            # A graph reads fixed addresses. Compiling and warming up on them too leaves nothing new for the capture.
            self._inputs = self._inputs or tuple(part.clone() for part in batch)
            batch = tuple(fixed.copy_(part) for fixed, part in zip(self._inputs, batch, strict=True))
        self._calls += 1
        if loss is not None:
            self._loss = lambda *batch: loss(self.network(*batch))
        if self.graphed and self._calls == _STEPS_BEFORE_CAPTURE + 1:
            self._capture(*batch)
        if self._graph is not None:
            with torch.cuda.device(self.device):
                self._graph.replay()
            return
        with self._on_side_stream():
            if self._wants_compiling:
                self._compile(*batch)
            self._update(*batch)

    @property
    def captured(self) -> bool:
        return self._graph is not None

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """Autograd remembers the stream of each pass, so all that come before a capture must be on the capture's."""
        if self._side is None:
            yield
            return
        main = torch.cuda.current_stream(self.device)
        self._side.wait_stream(main)
        with torch.cuda.stream(self._side):
            yield
        main.wait_stream(self._side)

    def _update(self, *batch: Tensor) -> None:
        self.optimizer.zero_grad()
        loss = self._loss(*batch)
        if loss.requires_grad:
            loss.backward()
        self.freeze_and_decay.apply(self.optimizer)
        self.optimizer.step()
        self.loss_sum += loss.detach()

    def _compile(self, *batch: Tensor) -> None:
        """Compiles both passes on a trial batch that leaves no trace, so that a failure costs nothing."""
        self._wants_compiling = False
        before = {name: value.clone() for name, value in self.network.state_dict().items()}
        say("Compiling the step ...")
        try:
            compiled = self._compiled_loss()
            compiled(*batch).backward()
            self._loss = compiled
            self.compiled = True
        # The compiler's errors share no narrower class. A fault of the model's own comes back in the plain step.
        except Exception as error:
            _fall_back("compile", error)
        self.network.load_state_dict(before)

    def _compiled_loss(self) -> Callable[..., Tensor]:
        network = self.network
        config = self.network.config
        if self.device.type == "cpu" and network.fits_kernels:
            return partial(network.kernel_loss, compile_kernels(config.d_model // config.heads))
        return torch.compile(network.loss, fullgraph=True, dynamic=False)

    def _capture(self, *batch: Tensor) -> None:
        """PyTorch's recipe for capturing a whole step, except that the warm-up steps are the run's own.

        A capture records its work and does not do it, so a failed one leaves the weights as they were.
        """
        self.optimizer.zero_grad()
        # Garbage that is freed during a capture can break it, and PyTorch leaves the collecting to us.
        gc.collect()
        try:
            # A capture that fails as it ends does not put the stream back, so the outer context does.
            with torch.cuda.device(self.device), self._on_side_stream():
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=self._side):
                    self._update(*batch)
            self._graph = graph
        except Exception as error:
            _fall_back("capture the step as a CUDA graph", error)
            self._loss = self.network.loss
            self.compiled = False
            self.graphed = False
            self._side = None

    def flush_moments(self) -> None:
        """Zeroes the vanishing momentum of rare labels before it turns denormal, which many CPUs are slow at."""
        for table in self.optimizer.param_groups[1]["params"]:
            if (momentum := self.optimizer.state[table].get("exp_avg")) is not None:
                momentum.masked_fill_(momentum.abs() < _NEGLIGIBLE, 0)

    def state(self) -> dict[str, Tensor]:
        state = {"loss_sum": self.loss_sum}
        for name, parameter in self.network.named_parameters():
            state |= {f"{name}/{key}": value for key, value in self.optimizer.state.get(parameter, {}).items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        parameters = dict(self.network.named_parameters())
        self.loss_sum.copy_(state["loss_sum"])
        for entry in state.keys() - {"loss_sum"}:
            name, key = entry.split("/")
            self.optimizer.state[parameters[name]][key] = state[entry].to(self.device)
