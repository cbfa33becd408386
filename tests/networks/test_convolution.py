import functools
import re

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax
from random_params import sample_params

from rlkit.networks import Conv
from rlkit.networks.kernels import byte_convolution, convolution
from rlkit.networks.normalisation import LayerNorm

KEY = jax.random.key(0, impl="unsafe_rbg")  # It compiles faster than the default generator.


@settings(max_examples=6)
@given(
    size=st.integers(1, 5),
    stride=st.integers(1, 4),
    margin=st.tuples(st.integers(0, 7), st.integers(0, 7)),
    padding=st.sampled_from(["VALID", "SAME"]),
    channels_first=st.booleans(),
    batch_size=st.just(2),
)
@example(size=8, stride=4, margin=(76, 76), padding="VALID", channels_first=True, batch_size=3)
@example(size=6, stride=1, margin=(30, 27), padding="SAME", channels_first=True, batch_size=2)
@example(size=2, stride=3, margin=(5, 6), padding="SAME", channels_first=False, batch_size=1)
def test_values_and_gradients_match_lax(size, stride, margin, padding, channels_first, batch_size):
    rng = np.random.default_rng(0)
    images = rng.standard_normal((batch_size, size + margin[0], size + margin[1], 3), np.float32)
    kernel = rng.standard_normal((size, size, 3, 4), np.float32)
    pads = lax.padtype_to_pads(images.shape[1:3], (size, size), (stride, stride), padding)

    def convolve_reference(images, kernel):
        layouts = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            images, kernel, (stride, stride), padding, dimension_numbers=layouts
        )

    def call_lowering(lowering, images, kernel, **options):
        images = images.transpose(0, 3, 1, 2) if channels_first else images
        return lowering(images, kernel, stride=stride, channels_first=channels_first, **options)

    @jax.jit
    def compute_outputs_and_gradients(images, kernel):
        results = []
        for function in (
            convolve_reference,
            functools.partial(call_lowering, convolution.convolve, padding=padding),
            functools.partial(call_lowering, convolution.convolve_with_lax, pads=pads),
        ):
            outputs, transpose = jax.vjp(function, images, kernel)
            results.append((outputs, *transpose(2 * outputs)))
        return results

    reference_results, *lowering_results = jax.device_get(
        compute_outputs_and_gradients(images, kernel)
    )
    for results in lowering_results:
        for actual, expected in zip(results, reference_results, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize(
    ("dtype", "size", "padding", "batch_size"),
    [("uint8", 8, "VALID", 13), ("int8", 8, "VALID", 3), ("int8", 9, "SAME", 1)],
)
def test_8_bit_images_match_lax(monkeypatch, dtype, size, padding, batch_size):
    # Microbatches of 2: `lax.map` and an unrolled loop, each with a remainder, and a single one.
    monkeypatch.setattr(byte_convolution, "_MICROBATCH_ELEMENTS", 3800)
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(batch_size, 2, 21, 26)).astype(dtype)
    kernel = rng.standard_normal((size, size, 2, 5), np.float32)

    def convolve_reference(kernel):
        layouts = ("NCHW", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            images.astype(np.float32), kernel, (4, 4), padding, dimension_numbers=layouts
        )

    def convolve_bytes(kernel):
        return convolution.convolve(images, kernel, stride=4, padding=padding, channels_first=True)

    def compute_value_and_gradient(function):
        compute_gradient = jax.grad(lambda kernel: (function(kernel) ** 2).sum())
        return jax.device_get(jax.jit(lambda x: (function(x), compute_gradient(x)))(kernel))

    actual_results = compute_value_and_gradient(convolve_bytes)
    expected_results = compute_value_and_gradient(convolve_reference)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


def test_background_is_median_of_init_images_and_has_no_gradient():
    rng = np.random.default_rng(0)
    init_images, new_images = rng.integers(256, size=(2, 5, 2, 4, 4), dtype=np.uint8)
    layer = Conv(3, 4, 4, pixels=True, subtract_background=True, initialiser="glorot_uniform")
    params = jax.jit(layer.init)(KEY, init_images)
    differences = (new_images - np.median(init_images, axis=0)).clip(-127, 127) / 16
    expected = np.einsum("bchw,hwcf->bf", differences, params["params"]["kernel"])
    for images in (new_images, new_images.astype(np.float32)):
        np.testing.assert_allclose(
            jax.jit(layer.apply)(params, images)[:, 0, 0], expected, atol=1e-4
        )
    grads = jax.jit(jax.grad(lambda p: layer.apply(p, images).sum()))(params)["params"]
    assert grads["kernel"].any()
    assert not grads["background"].any()


def test_layer_norm_matches_flax_with_or_without_centred_weights():
    rng = np.random.default_rng(0)
    images, output_weights = rng.standard_normal((2, 2, 3, 3, 4), np.float32)
    shapes = {"kernel": (1, 1, 4, 4), "bias": (4,)}, {"scale": (4,), "bias": (4,)}
    params = [{k: rng.standard_normal(v, np.float32) for k, v in x.items()} for x in shapes]

    def compute_value_and_gradient(conv, norm):
        def compute_loss(params):
            inner = conv.apply({"params": params[0]}, images)
            return (output_weights * norm.apply({"params": params[1]}, inner)).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(compute_loss))(params))

    expected = compute_value_and_gradient(nn.Conv(4, (1, 1)), nn.LayerNorm())
    for centred in (False, True):
        actual = compute_value_and_gradient(Conv(4, 1, centred=centred), LayerNorm(centred))
        for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
            np.testing.assert_allclose(actual_leaf, expected_leaf, atol=1e-4)


def test_second_derivatives_and_vmap_match_lax():
    rng = np.random.default_rng(0)
    images = rng.standard_normal((2, 3, 7, 6, 2), np.float32)
    kernels = rng.standard_normal((2, 3, 3, 2, 4), np.float32)

    def compute_penalty_gradients(lowering):
        def compute_penalty(images, kernel):
            images_gradient = jax.grad(lambda x: (lowering(x, kernel) ** 2).sum())(images)
            return (images_gradient**2).sum()

        return jax.jit(jax.vmap(jax.grad(compute_penalty, (0, 1))))(images, kernels)

    actual_gradients = compute_penalty_gradients(
        functools.partial(convolution.convolve, stride=2, padding="SAME", channels_first=False)
    )
    expected_gradients = compute_penalty_gradients(
        functools.partial(
            lax.conv_general_dilated,
            window_strides=(2, 2),
            padding="SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
    )
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it compiles for the CPU")
@pytest.mark.parametrize("stride", [1, 2])
def test_gradient_inside_a_loop_has_the_layouts_that_are_fast_on_the_cpu(stride):
    images = np.zeros((2, 5, 8, 8, 3), np.float32)
    layer = Conv(4, 3, stride)
    params = sample_params(layer, images[0])
    grad = jax.grad(lambda params, x: (layer.apply(params, x) ** 2).sum(), (0, 1))
    program = jax.jit(lambda params, images: lax.map(functools.partial(grad, params), images))
    text = program.lower(params, images).compile().as_text()
    assert re.findall(r"dim_labels=([\w>-]+)", text) == ["b01f_01io->b01f"] * 3


@pytest.mark.parametrize(("platform", "is_native"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_lowering_of_8_bit_images_depends_on_platform(platform, is_native):
    images = np.zeros((2, 2, 12, 12), np.uint8)
    layer = Conv(3, 8, stride=4, pixels=True)
    params = sample_params(layer, images)
    grad = jax.jit(jax.grad(lambda p: layer.apply(p, images).sum()))
    text = grad.trace(params).lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.convolution" in text) == is_native
    assert ("stablehlo.dot_general" in text) != is_native


def test_image_smaller_than_kernel_raises():
    with pytest.raises(ValueError, match="8x8 kernel is larger than its 7x7"):
        jax.eval_shape(Conv(3, 8).init, KEY, np.zeros((1, 7, 7, 1)))
