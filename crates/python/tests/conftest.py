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


@pytest.fixture
def backend_flags():
    """Restores them afterwards. They are no attributes, so `monkeypatch` cannot."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    flags = [(it, "fp32_precision") for it in (matmul, cudnn.rnn, cudnn.conv)]
    flags.append((matmul, "allow_fp16_reduced_precision_reduction"))
    before = [(owner, name, getattr(owner, name)) for owner, name in flags]
    yield
    for owner, name, value in before:
        setattr(owner, name, value)
