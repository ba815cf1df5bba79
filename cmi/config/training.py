"""Settings of the network, its loss and its optimisation."""

from typing import Literal, Self

from pydantic import Field, model_validator

from cmi.config.section import Section, Weight


class ModelConfig(Section):
    backbone: str = "resnet50.tv_in1k"
    """The timm model that encodes the photo. Its last four stages are used."""
    depth_backbone: str | None = None
    """The timm model that encodes depth. Null means a second copy of `backbone`."""
    pretrained: bool = True
    """Start both encoders from their published weights."""
    frozen: float = Field(default=0, ge=0, le=1)
    """Share of the photo encoder's layers, from its input on, that keep their pretrained weights."""
    depth_frozen: float = Field(default=0, ge=0, le=1)
    """The same for the depth encoder."""
    channels: int = Field(default=32, ge=8, le=512, multiple_of=8)
    """C, the width that each stage is reduced to."""
    latent_dim: int = Field(default=6, ge=2, le=1024)
    """K, the size of an embedding."""
    aspp_growth: int = Field(default=32, ge=8, le=512, multiple_of=8)
    """Channels that each DenseASPP branch adds. Its bottleneck is twice as wide."""
    attention_pool: int = Field(default=1, ge=1)
    """Position attention averages its keys and values over squares of this side."""
    streams: Literal["both", "rgb", "joined"] = "both"
    """`rgb` is one stream that needs no depth; `joined` is one stream with depth joined at its input."""
    embedding: Literal["conv", "linear", "none"] = "conv"
    """`linear` leaves out the convolution before an embedding; `none` leaves out embeddings and MI term."""
    output: Literal["merged", "fused"] = "merged"
    """`fused` predicts with the attention branch alone, in place of merging three maps."""

    @property
    def embedding_size(self) -> int:
        return self.latent_dim if self.streams == "both" and self.embedding != "none" else 0


class LossConfig(Section):
    mi_weight: Weight = 0.1
    """λ, the weight of the four stages' MI terms."""
    mi_form: Literal["club", "cosine", "released"] = "club"
    """The form of the MI term. `released` collapses the embeddings."""
    spread_floor: Weight = 0.5
    """The MI term pushes each embedding dimension's deviation across images up to this."""
    iou_weight: Weight = 0
    """Weight of an IoU loss beside each cross-entropy. It makes small objects count as much as large ones."""
    boundary_weight: Weight = 0
    """How much more the pixels along a mask's edge count in both losses."""
    output_weights: tuple[Weight, Weight, Weight, Weight] = (1.0, 0.8, 0.6, 0.4)
    """Weights of the losses on the final, fused, RGB and depth outputs."""


class AugmentConfig(Section):
    flip: bool = True
    """Mirror half of the samples left to right."""
    crop: float = Field(default=0.15, ge=0, lt=1)
    """Largest share of the width and of the height that a random crop removes."""
    rotation: float = Field(default=10, ge=0, le=180)
    """Largest rotation, in degrees."""
    colour: float = Field(default=0.2, ge=0, lt=1)
    """Largest relative change of the photo's brightness, contrast and saturation."""
    depth_dropout: float = Field(default=0, ge=0, le=1)
    """Share of samples whose depth is blanked or turned upside down, so that poor depth does less harm."""
    darkening: float = Field(default=0, ge=0, le=1)
    """Fraction of samples whose RGB image is made dark and noisy, so that the network learns to use depth."""


class TrainConfig(Section):
    epochs: int | None = Field(default=100, ge=1)
    """Passes over the training images. Null sets the length from `reference_samples`."""
    reference_samples: int = Field(default=4000, ge=1)
    """With `epochs` null, the samples that 1,000 images train for. It grows with the count's cube root."""
    max_steps: int | None = Field(default=None, ge=1)
    """End after this many steps if the epochs would take more. The schedule shrinks to fit."""
    max_validations: int | None = Field(default=None, ge=1)
    """Validate every few epochs, about this many times in all. Null means after every epoch."""
    early_stopping: int | None = Field(default=None, ge=1)
    """Stop after this many validations in a row without a new best score. Null means never."""
    min_validation_images: int = Field(default=1, ge=1)
    """With fewer validation images, their score is only logged, and the last weights are kept."""
    batch_size: int = Field(default=5, ge=2)
    """Images in one optimiser step, over all workers together."""
    accumulation: int = Field(default=1, ge=1)
    """Forward passes that a batch is divided into, to save memory."""
    lr: float = Field(default=5e-5, gt=0)
    """Adam's peak learning rate."""
    encoder_lr_scale: float = Field(default=1, gt=0)
    """The encoders learn at this multiple of `lr`."""
    depth_lr_scale: float | None = Field(default=None, gt=0)
    """The depth encoder learns at this multiple of `lr`. Null means `encoder_lr_scale`."""
    weight_decay: Weight = 0
    """AdamW's decay of convolutions and linear layers."""
    averaging: float = Field(default=0, ge=0, le=1)
    """Validate and keep a moving average of the weights, over about this share of the steps."""
    schedule: Literal["step", "thirds", "cosine"] = "step"
    """`step` divides the rate by 10 after 80% of the steps, `thirds` by 5 twice; `cosine` ends at zero."""
    warmup: float = Field(default=0, ge=0, lt=1)
    """Share of the steps over which the rate rises from zero."""
    batch_norm: Literal["auto", "local", "sync", "frozen"] = "auto"
    """Where the encoders' batch norm takes its statistics from."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is 16 bits where the hardware computes them natively."""
    compile: Literal["auto"] | bool = "auto"
    """Use torch.compile. `auto` does on a GPU, when the run is long enough to repay it."""
    cuda_graph: Literal["auto"] | bool = "auto"
    """Capture the step in a CUDA graph. `auto` does for one worker on a GPU."""
    log_every: int = Field(default=10, ge=1)
    """Steps between logged points. The loss is checked at each."""
    checkpoint_minutes: float = Field(default=2, ge=0)
    """Time between checkpoints, and so the most work that a kill loses."""

    @model_validator(mode="after")
    def _passes_hold_two_images(self) -> Self:
        if self.images_per_pass < 2:
            raise ValueError(
                "the MI term needs two images in each pass: "
                "raise train.batch_size or lower train.accumulation"
            )
        return self

    @property
    def images_per_pass(self) -> int:
        """Images in the smallest forward pass, over all workers."""
        return self.batch_size // self.accumulation


class ScribbleConfig(Section):
    smoothness_weight: Weight = 0.3
    """Weight of the penalty on changes of the map where the photo has no edge."""
    edge_weight: Weight = 1
    """Weight of the edge branch's cross-entropy against the photo's edges."""
    coherence_weight: Weight = 0
    """Weight of a penalty on nearby pixels of like colour and depth that the map tells apart."""


class StereoConfig(Section):
    reach: float = Field(default=0.08, gt=0, le=0.5)
    """Largest disparity of either sign in the cost volume, as a share of the width."""
    rise: float = Field(default=0.02, ge=0, le=0.1)
    """Largest vertical offset between the views, as a share of the height."""


class TeacherConfig(Section):
    confidence: float = Field(default=0.8, ge=0.5, lt=1)
    """A pixel of an unlabelled image is model-labelled if the teacher is this sure of it."""
    epochs: int | None = Field(default=None, ge=1)
    """The teacher's passes over the labelled images. Null means about as many steps as its student."""


class NirConfig(Section):
    channels: int = Field(default=32, ge=4, le=128, multiple_of=2)
    """Width of the first stage of the disparity and translation networks. The others scale with it."""
    stages: int = Field(default=7, ge=4, le=7)
    """Times that those networks halve the image."""
    reach: float = Field(default=0, ge=0, le=0.5)
    """Above zero, a cost volume over disparities up to this share of the width guides the network."""
    consistency_weight: Weight = 2
    """Weight of the difference between the two views' disparities."""
    smoothness_weight: Weight = 25
    """Weight of the edge-aware smoothness. Lights get 120 times it, glass 40 and glossy surfaces 3.2."""
    plain_start: float = Field(default=0.083, ge=0, le=1)
    """Share of the steps, at the start, that ignore the material maps."""
