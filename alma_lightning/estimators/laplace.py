"""The Laplace approximation (Daxberger et al., 2021), fitted by laplace-torch."""

import warnings
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from alma_lightning import seeds
from alma_lightning.errors import InputError, require_choice, require_positive
from alma_lightning.estimators.base import Rows
from alma_lightning.estimators.layers import StackedLinear
from alma_lightning.estimators.network import Network


class LaplaceNetwork(Network):
    """One network and a Gaussian over its weights. The members are draws through the linearised network.

    The draws are made once and kept, so a case's result depends on no other row, and predicting needs no Jacobians.

    Args:
        weights: Which weights are uncertain.
        samples: How many draws.
        prior_precision: Null chooses it by marginal likelihood.
    """

    draws: Tensor  # (samples, uncertain weights): departures from the trained weights

    def __init__(
        self,
        weights: Literal["last_layer", "all"] = "last_layer",
        samples: int = 100,
        prior_precision: float | None = None,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        require_choice("weights", weights, ("last_layer", "all"))
        require_positive(samples=samples, prior_precision=prior_precision)
        self.weights, self.samples, self.prior_precision = weights, samples, prior_precision
        self.register_buffer("draws", torch.empty(0))

    @property
    def chunk_rows(self) -> int:
        widest = max(self.classes, *(self.hidden if self.weights == "all" else [0]))
        return max(250_000 // (self.samples * widest), 16)

    def plain_network(self) -> nn.Sequential:
        """The trained network in ordinary layers, as laplace-torch wants it."""
        layers: list[nn.Module] = []
        for stacked in self._layers():
            linear = nn.Linear(stacked.weight.shape[2], stacked.weight.shape[1], device="meta")
            linear.weight = nn.Parameter(stacked.weight[0].cpu().double())
            linear.bias = nn.Parameter(stacked.bias[0, :, 0].cpu().double())
            layers += [linear, nn.ReLU()]
        return nn.Sequential(*layers[:-1])

    def finish(self, rows: Rows) -> None:
        from laplace import Laplace  # slow to import

        loader = DataLoader(TensorDataset(rows.features.cpu().double(), rows.labels.cpu()), batch_size=1024)
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            try:
                prior = self.prior_precision or 1.0
                posterior: Any = Laplace(
                    self.plain_network(), "classification", self.weights, "kron", prior_precision=prior
                )
                posterior.fit(loader)
                if self.prior_precision is None:
                    posterior.optimize_prior_precision(pred_type="glm", method="marglik")
                draws = posterior.sample(self.samples, seeds.generator(self.seed, "draws")) - posterior.mean
                if not draws.float().isfinite().all():
                    raise torch.linalg.LinAlgError
            except (torch.linalg.LinAlgError, SystemExit) as error:  # laplace-torch exits when it cannot decompose
                raise InputError(
                    "The Hessian of LaplaceNetwork is singular. Give it a larger prior_precision."
                ) from error
        self.draws = draws.detach().float().to(self.anchor.device)

    def forward(self, features: Tensor) -> Tensor:
        layers, draws = self._layers(), self.draws.double()
        hidden, shift = features.T, None  # (width, cases), and each draw's first-order change to it
        for layer in layers:
            outputs = layer(hidden[None])[0]
            if self.weights == "all" or layer is layers[-1]:
                width, inputs = layer.weight.shape[1:]
                weight, bias, draws = draws.tensor_split([inputs * width, (inputs + 1) * width], 1)
                own = torch.addmm(bias.reshape(-1, 1), weight.reshape(-1, inputs), hidden).unflatten(0, (-1, width))
                shift = own if shift is None else own + layer.weight[0].double() @ (shift * (hidden > 0))
            hidden = outputs.relu()
        assert shift is not None
        return shift.add_(outputs).softmax(1).mT

    def _layers(self) -> list[StackedLinear]:
        return [layer for layer in self.net.children() if isinstance(layer, StackedLinear)]
