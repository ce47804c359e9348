"""Normalizing flows as combinations of small parts: blocks, a base distribution and a loss."""

from detector_ood.core.flow_spec import FlowSpec, TrainingSpec
from detector_ood.flows.flow import Flow
from detector_ood.flows.train import fit_flow

__all__ = ["Flow", "FlowSpec", "TrainingSpec", "fit_flow"]
