import pytest
import torch
import torch._functorch.config


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.manual_seed(0)
    torch.set_num_threads(2)
    torch.backends.cudnn.allow_tf32 = False
    # Tests retain their graphs, which PyTorch otherwise refuses where it has compiled for any size.
    torch._functorch.config.donated_buffer = False
