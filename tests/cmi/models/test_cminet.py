import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

from cmi.config import Config
from cmi.errors import UserError
from cmi.models import blocks
from cmi.models.blocks import DenseASPP
from cmi.models.cminet import CMINet
from cmi.models.encoder import Encoder
from cmi.training.tasks import first_checkpoint
from tests.support import tiny_config


def tiny(*settings):
    torch.manual_seed(0)
    return CMINet(tiny_config("data.size=64", "loss.mi_form=cosine", *settings))


@pytest.mark.parametrize(
    "backbone",
    [
        *("resnet18", "convnext_atto", "mobilenetv4_conv_small", "efficientnet_b0", "regnety_002"),
        *("pvt_v2_b0", "swin_tiny_patch4_window7_224", "test_vit"),
    ],
)
def test_any_backbone_trains_all_its_weights(backbone):
    model = tiny(f"model.backbone={backbone}")
    logits, embeddings, _ = model(torch.rand(2, 3, 64, 64), torch.rand(2, 1, 64, 64))
    assert (logits.shape, embeddings.shape) == ((2, 4, 64, 64), (2, 2, 4, 6))
    (logits.mean() + embeddings.mean()).backward()
    # DDP waits for the gradient of every weight that asks for one.
    assert [name for name, w in model.named_parameters() if w.requires_grad and w.grad is None] == []


@pytest.mark.parametrize("shape", [(32, 32), (45, 77), (130, 33)])
def test_any_input_size_and_deterministic_inference(shape):
    model = tiny("model.latent_dim=3", "loss.mi_form=released").eval()
    inputs = torch.rand(2, 3, *shape), torch.rand(2, 1, *shape)
    first, second = model(*inputs), model(*inputs)
    assert first.logits.shape == (2, 4, *shape)
    assert torch.equal(first.logits, second.logits)
    torch.testing.assert_close(
        model(inputs[0][:1], inputs[1][:1]).logits, first.logits[:1], atol=1e-4, rtol=0
    )


def test_an_embedding_is_tiled_onto_the_other_modality():
    model = tiny().eval()
    seen = {}
    model.rgb.decoder.register_forward_pre_hook(lambda _, inputs: seen.update(refined=inputs[0]))
    rgb, depth = torch.rand(1, 3, 64, 64), torch.rand(1, 1, 64, 64)
    embeddings = model(rgb, depth).embeddings
    assert torch.equal(seen["refined"][:, :32], model.depth(depth)[0])
    assert torch.equal(seen["refined"][:, 32:, 5, 9], embeddings[:, 0, 3])


def test_the_papers_network_has_two_separate_resnet_50s():
    with torch.device("meta"):
        model = CMINet(Config())
    assert model.rgb.encoder.widths == model.depth.encoder.widths == [256, 512, 1024, 2048]
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(50e6, rel=0.02)


@pytest.mark.parametrize("way", ["attend_fused", "attend_in_strips"])
def test_attention_and_its_gradient_equal_the_full_matrixs(way, monkeypatch):
    monkeypatch.setattr(blocks, "attend_in_strips", getattr(blocks, way))
    monkeypatch.setattr(blocks, "_STRIP", 7 * 20)
    torch.manual_seed(0)
    inputs = [torch.randn(2, *shape, requires_grad=True) for shape in ((50, 16), (20, 16), (20, 134))]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        found = blocks.attend(*inputs)
    expected = (inputs[0] @ inputs[1].mT / 4).softmax(-1) @ inputs[2]
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(output.square().sum(), inputs) for output in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_frozen_layers_are_the_first_and_each_encoder_has_its_own_share():
    assert all(weight.requires_grad for weight in tiny("model.frozen=1").parameters())
    model = tiny("model.pretrained=true", "model.frozen=0.5", "model.depth_frozen=1")
    learns = [weight.requires_grad for weight in model.rgb.encoder.parameters()]
    assert learns == sorted(learns)
    assert sum(learns) == pytest.approx(len(learns) / 2, abs=1)
    assert not any(weight.requires_grad for weight in model.depth.encoder.parameters())


@pytest.mark.parametrize("size", [64, 70, 79])
def test_a_transformer_sees_the_whole_image_at_a_size_that_its_patches_do_not_fill(size):
    encoder = Encoder("test_vit", 3, size, pretrained=False, frozen=0)
    images = torch.rand(1, 3, size, size, requires_grad=True)
    encoder(images)[-1][:, 0].sum().backward()
    assert images.grad.abs().sum(dim=1).min() > 0


def test_dense_aspp_equals_its_definition_by_concatenation():
    block, features = DenseASPP(10, 8), torch.randn(2, 10, 30, 30)
    weights, biases = block.from_input.weight.split(block.widths), block.from_input.bias.split(block.widths)
    dense = features
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        if index:
            weight = torch.cat([weight, block.from_branches[index - 1].weight], dim=1)
        mixed = F.conv2d(dense, weight[..., None, None], bias)
        if index < 5:
            dense = torch.cat([dense, block.branches[index](mixed.relu())], dim=1)
    torch.testing.assert_close(block(features), mixed, atol=1e-5, rtol=0)


def test_both_encoders_start_from_the_published_weights(tmp_path, monkeypatch):
    published = timm.create_model("test_resnet").state_dict()
    save_file(published, tmp_path / "model.safetensors")
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda *_, **__: str(tmp_path / "model.safetensors")
    )
    weights = first_checkpoint(tiny_config("model.pretrained=true")).weights
    for stream in ("rgb", "depth"):
        assert torch.equal(
            weights[f"{stream}.encoder.backbone.layer2.0.conv1.weight"], published["layer2.0.conv1.weight"]
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.backbone=resnet19"], "no model resnet19"),
        (["model.backbone=resnet18.nonsense"], "nonsense"),
        (["model.backbone=levit_128s"], "levit_128s"),
        (["model.backbone=test_byobnet", "model.pretrained=true"], "could not be downloaded"),
    ],
)
def test_an_unusable_backbone_is_explained(settings, message):
    with pytest.raises(UserError, match=message):
        first_checkpoint(tiny_config(*settings))
