//! Convolution and pooling.

use crate::translation::Node;
use tilework_graph::{Convolution, Error, Pooling, Transposition, Window, WindowPadding};

pub(super) fn take_convolution(node: &mut Node<'_>) -> Convolution {
    // The weights determine the kernel's size, so the attribute is redundant.
    if let Some(declared) = node.take_optional::<Vec<usize>>("kernel_shape")
        && let Some([_, _, actual @ ..]) =
            node.get_constant_shape(if node.op_type == "QLinearConv" { 3 } else { 1 })
        && declared != actual
    {
        let expected = format!("{actual:?}, as the weights");
        node.report_error(Error::invalid("kernel_shape", expected, format_args!("{declared:?}")));
    }
    Convolution { window: take_window(node), groups: node.take_or("group", 1) }
}

pub(super) fn take_transposition(node: &mut Node<'_>) -> Transposition {
    Transposition {
        output_padding: node.take("output_padding"),
        output_shape: node.take("output_shape"),
    }
}

pub(super) fn take_pooling(node: &mut Node<'_>) -> Pooling {
    Pooling {
        kernel: node.take_required("kernel_shape"),
        window: take_window(node),
        ceil_mode: node.take("ceil_mode"),
    }
}

fn take_window(node: &mut Node<'_>) -> Window {
    let paddings = [
        ("NOTSET", WindowPadding::Explicit(node.take("pads"))),
        ("VALID", WindowPadding::default()),
        ("SAME_UPPER", WindowPadding::SameUpper),
        ("SAME_LOWER", WindowPadding::SameLower),
    ];
    Window {
        strides: node.take("strides"),
        dilations: node.take("dilations"),
        padding: node.take_choice("auto_pad", &paddings),
    }
}
