"""What fastcore/_compat/dispatch.py and module_calls.py assume of torch."""

import threading

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastcore._compat import dispatch, module_calls, saved_tensors
from fastcore.nn import accelerate


def test_this_torch_has_every_name():
    reasons = dispatch.why_ops_are_not_taken(), module_calls.WHY_HOOKS_ARE_HIDDEN, saved_tensors.WHY_SAVING_IS_HIDDEN
    assert reasons == (None, None, None)


def test_the_kernels_are_on_for_one_call_on_one_thread():
    def look():
        seen.append(torch._C._dispatch_tls_is_dispatch_key_included(dispatch._key))

    def look_here_and_elsewhere():
        look()
        dispatch.call_taking_ops(False, look)
        (thread := threading.Thread(target=look)).start()
        thread.join()

    seen = []
    dispatch.call_taking_ops(True, look_here_and_elsewhere)
    look()
    assert seen == [True, False, False, False]


def test_a_checkpoint_is_noticed_in_both_of_its_runs():
    seen, input = [], torch.ones(1, requires_grad=True)
    checkpoint(
        lambda x: seen.append(saved_tensors.is_in_checkpoint()) or x.sin(), input, use_reentrant=False
    ).backward()
    assert (*seen, saved_tensors.is_in_checkpoint()) == (True, True, False)


def test_buffers_that_are_not_persistent_stay_so():
    model = accelerate(nn.Conv2d(1, 1, 1))
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    assert list(model.state_dict()) == ["weight", "bias"]
