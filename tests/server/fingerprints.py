"""Checks a server's fingerprint against transformers."""

import functools

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.server.reading import find, named
from tests.support.dumps import fingerprints_in, project_blocks
from tests.support.model_server import model_folder


def wait_for_fingerprints(name, source, count=1):
    region = find(name, source, until=lambda r: len(named(r, "graph.fingerprint")) >= count)
    return fingerprints_in(region.spans)


@functools.cache
def _reference(layers):
    options = {"num_hidden_layers": layers, "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained(model_folder(), **options)


def expect_the_references(fingerprint, ids):
    """`ids` are the prompt's and the output's. Of rows of two tokens, the error would be over 1."""
    is_real = fingerprint.positions < len(ids)  # the overlap loop runs a step too many
    positions = fingerprint.positions[is_real]
    assert fingerprint.token_ids[is_real].tolist() == [ids[at] for at in positions]
    assert fingerprint.present.all()
    wanted = project_blocks(_reference(fingerprint.model.layers), torch.tensor(ids))
    blocks = [(at, tap) for at, tap in enumerate(fingerprint.taps) if tap.role]
    assert blocks
    for at, tap in blocks:
        exact = wanted[tap.layer, tap.role][positions]
        errors = np.linalg.norm(fingerprint.values[is_real, at] - exact, axis=1)
        errors /= np.linalg.norm(exact, axis=1)
        assert np.median(errors) < 0.1, tap.key
        assert errors.max() < 0.6, tap.key
