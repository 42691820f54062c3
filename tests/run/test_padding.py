"""Finding the padding of a batch."""

import torch
from torch import nn

from qatkit.recording.inputs import Inputs
from qatkit.run.padding import input_masks, output_masks, token_mask, without_padding

SOURCE, TARGET = torch.tensor([[1, 1, 1], [1, 1, 0]]), torch.tensor([[1, 0, 0], [1, 1, 0]])
HIDDEN = torch.arange(12.0).view(2, 3, 2)


class Translator(nn.Module):
    def forward(self, input_ids, attention_mask=None, decoder_attention_mask=None):
        raise NotImplementedError


def test_a_mask_is_found_by_its_position_too():
    masks = input_masks(Translator(), Inputs((SOURCE, SOURCE), {}))
    assert token_mask(masks, HIDDEN).tolist() == [True] * 5 + [False]
    assert token_mask([], HIDDEN).tolist() == [True] * 6


def test_outputs_go_by_the_decoders_mask_and_only_if_they_have_a_row_for_each_position():
    masks = output_masks(Translator(), Inputs((SOURCE, SOURCE, TARGET), {}))
    assert without_padding(masks, HIDDEN).tolist() == [[0, 1], [6, 7], [8, 9]]
    assert without_padding(masks, HIDDEN[..., 0]).shape == (2, 3)
