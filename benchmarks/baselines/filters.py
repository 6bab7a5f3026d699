"""Other ways to find triggered images. ART's two are its own code, and are told the target class."""

import numpy as np
import torch
from torch import Tensor

from untrojan.models.classifier import Classifier

_OVERLAYS = 10


def spectral_signatures(features: Tensor) -> Tensor:
    """Scores, from the last hidden layer of one class's images."""
    from art.defences.detector.poison import SpectralSignatureDefense

    return torch.from_numpy(SpectralSignatureDefense.spectral_signature_scores(features.numpy()))[:, 0]


def activation_clustering(features: Tensor) -> Tensor:
    """Flags, from the same, with ART's defaults."""
    from art.defences.detector.poison import ClusteringAnalyzer
    from art.defences.detector.poison.activation_defence import cluster_activations

    np.random.seed(0)
    clusters, _ = cluster_activations([features.numpy()], 2, 10, "PCA", "KMeans")
    return torch.from_numpy(np.array(ClusteringAnalyzer().analyze_by_size(clusters)[0][0], int) == 0)


def strip(model: Classifier, pixels: Tensor, trusted: Tensor) -> Tensor:
    """Scores, by Gao et al. (2019): a triggered image keeps a sure answer under any clean one laid over it."""
    overlays = (trusted[torch.randint(len(trusted), (len(pixels),))] for _ in range(_OVERLAYS))
    return -sum(torch.special.entr(model.logits((pixels + one).clamp(max=1)).softmax(1)).sum(1) for one in overlays)
