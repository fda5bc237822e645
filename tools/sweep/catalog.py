"""The architectures, chosen for wide use and for differing in structure. One that fails stays on the list.

A row gives the sizes that the table in `shrinking.py` does not get right, and the settings without which the library
itself cannot run the model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import transformers

from tools.sweep import batches
from tools.sweep.architecture import Architecture, from_timm, from_transformers
from tools.sweep.shrinking import PATCH, SIDE, WIDTH

causal = partial(from_transformers, "AutoModelForCausalLM", batches.text)
masked = partial(from_transformers, "AutoModelForMaskedLM", batches.text)
translator = partial(from_transformers, "AutoModelForSeq2SeqLM", batches.translation)
classifier = partial(from_transformers, "AutoModelForImageClassification", batches.pictures)
fixed_classifier = partial(from_transformers, "AutoModelForImageClassification", batches.fixed_pictures)
segmenter = partial(from_transformers, "AutoModelForSemanticSegmentation", batches.segmented_pictures)
depth = partial(from_transformers, "AutoModelForDepthEstimation", batches.plain_pictures, scored=("predicted_depth",))
detector = partial(from_transformers, "AutoModelForObjectDetection", scored=("logits", "pred_boxes"))
video = partial(from_transformers, "AutoModelForVideoClassification", batches.videos)
ctc = partial(from_transformers, "AutoModelForCTC")
sound_classifier = partial(from_transformers, "AutoModelForAudioClassification")
transcriber = partial(from_transformers, "AutoModelForSpeechSeq2Seq")
contrastive = partial(from_transformers, "AutoModel", batches.pairs)
describer = partial(from_transformers, "AutoModelForImageTextToText")


def each(make: Callable[..., Architecture], names: str, **sizes: Any) -> list[Architecture]:
    return [make(name, **sizes) for name in names.split()]


_TWO_STAGES: dict[str, Any] = {"depths": [1, 1], "hidden_sizes": [16, 32]}
_RESNET = transformers.ResNetConfig(embedding_size=8, out_indices=[1, 2], **_TWO_STAGES)
_THREE_STAGES = transformers.ResNetConfig(
    embedding_size=8, depths=[1] * 3, hidden_sizes=[16] * 3, out_indices=[1, 2, 3]
)
_WINDOWS = {"depths": [2, 1], "num_heads": [2, 2]}
_NECK: dict[str, Any] = {"neck_hidden_sizes": [8, 16], "reassemble_factors": [2, 0.5]}
_WAVE_ENCODER: dict[str, Any] = {"conv_dim": [16] * 3, "conv_kernel": [10, 8, 8], "conv_stride": [5, 8, 8]}

TRANSFORMERS = {
    "Decoders": [
        *each(causal, "llama mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj gpt_bigcode opt bloom"),
        *each(causal, "falcon mpt cohere2 olmo2 granite starcoder2 glm4 xglm"),
        causal("gemma3n_text", num_kv_shared_layers=0, activation_sparsity_pattern=[0.95, 0.0], intermediate_size=48),
        causal("gemma4_text", global_head_dim=16),
        causal("gpt_neo", attention_types=[[["global", "local"], 1]]),
        causal("smollm3", no_rope_layer_interval=2),
    ],
    "Mixtures of experts": [
        *each(causal, "mixtral qwen2_moe qwen3_moe deepseek_v3 gpt_oss olmoe granitemoe phimoe glm4_moe"),
        causal("deepseek_v2", num_experts_per_tok=2),
        causal("llama4_text", no_rope_layer_interval=2),
        translator(
            "switch_transformers", num_sparse_encoder_layers=1, num_sparse_decoder_layers=1, decoder_start_token_id=0
        ),
    ],
    "State spaces, recurrences and hybrids": [
        *each(causal, "mamba falcon_mamba rwkv qwen3_next qwen3_5_text nemotron_h"),
        causal("mamba2", num_heads=4),
        causal("jamba", attn_layer_period=2, attn_layer_offset=1),
        causal("bamba", attn_layer_indices=[1]),
        causal("recurrent_gemma", num_hidden_layers=3),
        causal("lfm2", full_attn_idxs=[1], block_multiple_of=16),
    ],
    "Long contexts": [
        *each(masked, "longformer nystromformer"),
        from_transformers("AutoModelForMaskedLM", batches.long_text, "big_bird"),
        *each(translator, "led pegasus_x"),
        translator("longt5", decoder_start_token_id=0),
        from_transformers(
            "AutoModelForSequenceClassification",
            batches.chunked_text,
            "reformer",
            attn_layers=["local", "lsh"],
            axial_pos_embds=False,
            local_attn_chunk_length=4,
            lsh_attn_chunk_length=4,
            hash_seed=0,
        ),
        causal("xlnet"),
    ],
    "Encoders": [
        *each(masked, "bert roberta xlm-roberta distilbert albert electra deberta deberta-v2 modernbert mpnet"),
        *each(masked, "convbert roformer xlm"),
        masked("mobilebert", embedding_size=16),
        masked("esm", vocab_size=64, pad_token_id=1, mask_token_id=32),
        masked("funnel", block_sizes=[1, 1]),
        from_transformers("AutoModelForMaskedLM", batches.unmasked_text, "fnet"),
        from_transformers(
            "AutoModelForSequenceClassification", batches.classified_text, "canine", local_transformer_stride=4
        ),
    ],
    "Encoder-decoders": [
        *each(translator, "mt5 bart mbart marian pegasus m2m_100 prophetnet t5gemma"),
        translator("t5", decoder_start_token_id=0),
    ],
    "Vision": [
        *each(fixed_classifier, "vit beit"),
        from_transformers("DeiTForImageClassification", batches.fixed_pictures, "deit"),
        classifier("dinov2"),
        *each(classifier, "swin swinv2", **_WINDOWS),
        *each(classifier, "convnext convnextv2", num_stages=2, **_TWO_STAGES),
        classifier("resnet", **_TWO_STAGES),
        classifier("regnet", groups_width=8, **_TWO_STAGES),
        classifier("poolformer", num_encoder_blocks=2, **_TWO_STAGES),
        classifier("focalnet", **_TWO_STAGES),
        classifier("efficientnet", width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128),
        classifier("mobilenet_v2", depth_multiplier=0.25),
        classifier("mobilevit", hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8, 8, 8, 8, 8, 8, 16]),
        classifier("cvt", embed_dim=[8, 16, 16], num_heads=[1, 2, 2], depth=[1, 2, 3]),
        from_transformers(
            "LevitForImageClassification",
            batches.fixed_pictures,
            "levit",
            image_size=64,
            patch_size=16,
            hidden_sizes=[16, 32, 48],
            depths=[1, 1, 1],
        ),
        fixed_classifier("hiera", image_size=[64, 64], depths=[1, 1, 1, 1], embed_dim=8),
        from_transformers("AutoModel", batches.plain_pictures, "dinov3_vit", scored=("last_hidden_state",)),
        from_transformers("AutoModelForPreTraining", batches.masked_pictures, "vit_mae"),
        segmenter("segformer", num_encoder_blocks=2, num_attention_heads=[1, 2], **_TWO_STAGES),
        segmenter("upernet", backbone_config=_THREE_STAGES, auxiliary_in_channels=16),
        depth("dpt", backbone_out_indices=[0, 1], **_NECK),
        depth("depth_anything", backbone_config={"out_indices": [1, 2]}, depth_estimation_type="metric", **_NECK),
        detector(batches.padded_pictures, "detr", backbone_config=_RESNET),
        detector(
            batches.padded_pictures, "deformable_detr", backbone_config=_RESNET, num_feature_levels=3, decoder_layers=2
        ),
        detector(batches.plain_pictures, "yolos", image_size=[SIDE, SIDE]),
        from_transformers(
            "AutoModelForImageToImage",
            batches.plain_pictures,
            "swin2sr",
            scored=("reconstruction",),
            depths=[2],
            num_heads=[2],
        ),
        *each(video, "videomae timesformer"),
    ],
    "Speech": [
        *each(partial(ctc, batches.waves), "wav2vec2 hubert wav2vec2-conformer", vocab_size=32, **_WAVE_ENCODER),
        *each(partial(sound_classifier, batches.classified_waves), "wavlm sew", **_WAVE_ENCODER),
        ctc(batches.spectrograms, "wav2vec2-bert", vocab_size=32),
        ctc(batches.spectrograms_for_ctc, "parakeet_ctc"),
        sound_classifier(batches.classified_spectrograms, "audio-spectrogram-transformer", max_length=32),
        transcriber(batches.fixed_spectrograms, "whisper", max_source_positions=12),
        transcriber(batches.spectrograms, "speech_to_text"),
        transcriber(batches.waves, "speecht5", **_WAVE_ENCODER),
        transcriber(batches.waves, "moonshine", pad_token_id=0),
    ],
    "Multimodal": [
        *each(contrastive, "clip siglip owlvit"),
        describer(batches.captions, "blip"),
        describer(batches.captions, "git"),
        describer(batches.picture_prompts(4), "blip-2", image_token_index=5),
        describer(batches.picture_prompts((SIDE // PATCH) ** 2), "llava"),
        describer(batches.picture_prompts((SIDE // PATCH) ** 2, has_types=True), "paligemma"),
        describer(batches.picture_prompts(4, has_types=True), "gemma3", mm_tokens_per_image=4),
        describer(batches.tiled_prompts, "idefics3"),
        describer(
            batches.patch_prompts,
            "qwen2_vl",
            vision_config={"depth": 2},
            text_config={"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        ),
        describer(batches.screenshots, "pix2struct"),
        from_transformers(
            "AutoModelForSeq2SeqLM", batches.sound_prompts, "qwen2_audio", audio_config={"max_source_positions": 8}
        ),
        from_transformers(
            "AutoModelForSequenceClassification", batches.documents, "layoutlmv3", coordinate_size=6, shape_size=4
        ),
    ],
}

_PLAIN = {"depth": 2, "embed_dim": WIDTH, "num_heads": 2}
_FOUR_STAGES: dict[str, Any] = {"depths": (1, 1, 1, 1), "dims": (8, 16, 24, 32)}
_SMALL_RESNET = {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32)}

TIMM = {
    "Convolutional": [
        *each(from_timm, "resnet50 resnext50_32x4d seresnet50 ecaresnet50d res2net50_26w_4s", **_SMALL_RESNET),
        *each(from_timm, "resnest14d resnetblur50", **_SMALL_RESNET),
        from_timm("resnetv2_50d_gn", layers=(1, 1), channels=(128, 128)),
        from_timm("densenet121", block_config=(2, 2), growth_rate=8),
        from_timm("VGG", cfg=[8, "M", 16, 16, "M"], mlp_ratio=0.01),
        from_timm("tf_efficientnetv2_s", channel_multiplier=0.25, depth_multiplier=0.1),
        *each(from_timm, "tinynet_e mixnet_s"),
        from_timm("mobilenetv3_small_050"),
        from_timm("mobilenetv4_conv_small_050"),
        from_timm("ghostnet_050"),
        from_timm("regnety_002"),
        from_timm("test_nfnet"),
        *each(from_timm, "convnext_tiny convnextv2_atto inception_next_atto", **_FOUR_STAGES),
    ],
    "Attention and mixers": [
        *each(partial(from_timm, side=48), "vit_tiny_patch16_224 deit_tiny_distilled_patch16_224", **_PLAIN),
        *each(partial(from_timm, side=48), "beit_base_patch16_224 cait_xxs24_224", **_PLAIN),
        from_timm("eva02_tiny_patch14_224", 42, **_PLAIN),
        from_timm("xcit_nano_12_p16_224", **_PLAIN),
        *each(
            partial(from_timm, side=64),
            "swin_tiny_patch4_window7_224 swinv2_tiny_window8_256",
            embed_dim=16,
            window_size=4,
            depths=(2, 1),
            num_heads=(2, 2),
        ),
        from_timm("pvt_v2_b0", depths=(1, 1, 1, 1), embed_dims=(8, 16, 20, 32)),
        from_timm("maxvit_pico_rw_256", 64, depths=(1, 1), embed_dim=(32, 32)),
        from_timm("davit_tiny", depths=(1, 1), embed_dims=(16, 32), num_heads=(2, 2)),
        from_timm("mobilevit_xxs"),
        from_timm("MetaFormer", depths=(1, 1), dims=(16, 32)),
        from_timm("mambaout_femto", **_FOUR_STAGES),
        from_timm("MlpMixer", 48, num_blocks=2, embed_dim=WIDTH),
    ],
}

ARCHITECTURES = {row.name: row for group in (*TRANSFORMERS.values(), *TIMM.values()) for row in group}
