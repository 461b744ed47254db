import weakref

import pytest
import torch

from optplan.runtime.comm.buffers import Buffers


def test_a_buffer_is_reused_only_after_its_last_view_is_gone():
    buffers = Buffers(torch.device("cpu"))
    view = buffers.take([1000, 100]).unsafe_split_with_sizes([60, 40], 1)[0].data
    address, other = view.data_ptr(), buffers.take([1000, 100])
    assert other.data_ptr() != address
    del view
    assert buffers.take([999, 100]).data_ptr() == address


def test_a_buffer_that_a_whole_step_did_not_use_is_freed():
    buffers = Buffers(torch.device("cpu"))
    buffers.take([2**17])
    buffer = weakref.ref(buffers._returned[0])
    buffers.start_step()
    assert buffer() is not None
    buffers.start_step()
    assert buffer() is None


@pytest.mark.parametrize(("size", "is_kept"), [(2**17, True), (2**24, False)])
def test_a_large_step_frees_idle_buffers_before_it_takes_new_memory(size, is_kept):
    buffers = Buffers(torch.device("cpu"))
    buffers.take([size])
    buffer = weakref.ref(buffers._returned[0])
    buffers.take([2 * size])
    assert (buffer() is not None) == is_kept


@pytest.mark.parametrize(("size", "is_kept"), [(2**17, True), (2**24, False)])
def test_a_large_step_does_not_keep_the_outputs_of_the_step_before(size, is_kept):
    buffers = Buffers(torch.device("cpu"))
    outputs = buffers.take([size])
    [buffer] = map(weakref.ref, buffers._all)
    buffers.start_step()
    outputs = buffers.take(outputs.shape)
    assert (buffer() is not None) == is_kept
