"""The Laplace approximation (Daxberger et al., 2021), fitted by laplace-torch."""

import warnings
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from alma_lightning import seeds
from alma_lightning.errors import InputError, require, require_choice, require_positive
from alma_lightning.estimators.network import Network
from alma_lightning.estimators.plain import Rows
from alma_lightning.estimators.plain.laplace import PlainLaplace

_MANY_CLASSES = 50


class LaplaceNetwork(PlainLaplace, Network):
    """One network and a Gaussian over its weights. The members are draws through the linearised network.

    The draws are made once and kept, so a case's result depends on no other row, and predicting needs no Jacobians.

    Args:
        weights: Which weights are uncertain.
        samples: How many draws.
        prior_precision: Null chooses it by marginal likelihood.
    """

    def __init__(
        self,
        weights: Literal["last_layer", "all"] = "last_layer",
        samples: int = 100,
        prior_precision: float | None = None,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        require_choice("weights", weights, ("last_layer", "all"))
        require(weights == "last_layer" or not self.network, "With a `network`, only `weights: last_layer` is offered.")
        require_positive(samples=samples, prior_precision=prior_precision)
        self.weights, self.samples, self.prior_precision = weights, samples, prior_precision

    def plain_network(self) -> nn.Sequential:
        """The trained network in ordinary layers, as laplace-torch wants it."""
        layers: list[nn.Module] = []
        for stacked in self._layers():
            linear = nn.Linear(stacked.weight.shape[2], stacked.weight.shape[1], device="meta")
            linear.weight = nn.Parameter(stacked.weight[0].cpu().double())
            linear.bias = nn.Parameter(stacked.bias[0, :, 0].cpu().double())
            layers += [linear, nn.ReLU()]
        return nn.Sequential(*[nn.Identity()] * bool(self.network), *layers[:-1])  # it wants two modules

    def finish(self, rows: Rows) -> None:
        from laplace import Laplace  # slow to import

        from alma_lightning.estimators.curvature import LastLayerCurvature

        features = rows.features
        if self.network:
            with torch.no_grad():
                features = self.net.eval().hidden(features.T[None], slice(None))[0].T
        loader = DataLoader(TensorDataset(features.cpu().double(), rows.labels.cpu()), batch_size=1024)
        backend = LastLayerCurvature if self.classes > _MANY_CLASSES and self.weights == "last_layer" else None
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            try:
                prior = self.prior_precision or 1.0
                settings: dict[str, Any] = {"prior_precision": prior, "backend": backend}
                posterior: Any = Laplace(self.plain_network(), "classification", self.weights, "kron", **settings)
                posterior.fit(loader)
                if self.prior_precision is None:
                    posterior.optimize_prior_precision(pred_type="glm", method="marglik")
                draws = posterior.sample(self.samples, seeds.generator(self.seed, "draws")) - posterior.mean
                if not draws.float().isfinite().all():
                    raise torch.linalg.LinAlgError
            except (torch.linalg.LinAlgError, SystemExit) as error:  # laplace-torch exits when it cannot decompose
                remedy = "Give it a larger prior_precision."
                raise InputError(f"The Hessian of LaplaceNetwork is singular. {remedy}") from error
        self.draws = draws.detach().float().to(self.anchor.device)
