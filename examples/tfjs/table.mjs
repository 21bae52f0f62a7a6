// A row takes the list of a node's inputs, and its attributes. Settings such as axes come as plain numbers.
import * as tf from "@tensorflow/tfjs";

export function need(condition, use) {
  if (!condition) throw new Error(`no counterpart for ${use}`);
}

const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
const fromStart = (axis, rank) => (axis + rank) % rank;
const plain = (f) => (inputs) => f(...inputs);
const folded = (f) => (inputs) => inputs.reduce((a, b) => f(a, b));
const reduction = (f) => ([x, axes], { keepdims }) => f(x, axes?.length ? axes : null, Boolean(keepdims));
const alongLast = (f) => ([x], { axis }) => (need(fromStart(axis, x.rank) === x.rank - 1, "another axis than the last"), f(x));

// Its images have their channels last.
function onImage(x, f) {
  need(x.rank === 4, "other than two spatial axes");
  return tf.transpose(f(tf.transpose(x, [0, 2, 3, 1])), [0, 3, 1, 2]);
}
const unpadded = (f) => ([x], { kernel_shape, strides }) => onImage(x, (image) => f(image, kernel_shape, strides, "valid"));

function conv([x, w, bias], { strides, pads }) {
  const padding = [[0, 0], [pads[0], pads[2]], [pads[1], pads[3]], [0, 0]];
  return onImage(x, (image) => {
    const y = tf.conv2d(tf.pad(image, padding), tf.transpose(w, [2, 3, 1, 0]), strides, "valid");
    return bias ? tf.add(y, bias) : y;
  });
}

function gemm([a, b, c], { alpha, beta, transA, transB }) {
  need(a.rank === 2 && b.rank === 2, "other than matrices");
  const y = tf.mul(alpha, tf.matMul(a, b, Boolean(transA), Boolean(transB)));
  return c ? tf.add(y, tf.mul(beta, c)) : y;
}

function gather([x, indices], { axis }) {
  const at = fromStart(axis, x.rank);
  const y = tf.gather(x, Array.from(indices.dataSync(), (index) => fromStart(index, x.shape[at])), at);
  return tf.reshape(y, [...x.shape.slice(0, at), ...indices.shape, ...x.shape.slice(at + 1)]);
}

function pad([x, pads, ...more], { mode }) {
  need(!more.length && Math.min(0, ...pads) === 0, "a value, axes or a crop");
  const widths = x.shape.map((_, axis) => [pads[axis], pads[x.rank + axis]]);
  need(["constant", "reflect"].includes(mode), `the mode ${mode}`);
  return mode === "constant" ? tf.pad(x, widths) : tf.mirrorPad(x, widths, mode);
}

export const ROWS = {
  Abs: plain(tf.abs),
  Acos: plain(tf.acos),
  Acosh: plain(tf.acosh),
  Add: plain(tf.add),
  Asin: plain(tf.asin),
  Asinh: plain(tf.asinh),
  Atan: plain(tf.atan),
  Atanh: plain(tf.atanh),
  AveragePool: unpadded(tf.avgPool),
  Ceil: plain(tf.ceil),
  Concat: (inputs, { axis }) => tf.concat(inputs, axis),
  Conv: conv,
  Cos: plain(tf.cos),
  Cosh: plain(tf.cosh),
  CumSum: ([x, axis], { exclusive, reverse }) => tf.cumsum(x, fromStart(axis, x.rank), Boolean(exclusive), Boolean(reverse)),
  Div: plain(tf.div),
  Elu: plain(tf.elu),
  Erf: plain(tf.erf),
  Exp: plain(tf.exp),
  Expand: ([x, shape]) => tf.broadcastTo(x, tf.broadcast_util.assertAndGetBroadcastShape(x.shape, shape)),
  Expm1: plain(tf.expm1),
  Flatten: ([x], { axis }) => tf.reshape(x, [product(x.shape.slice(0, axis)), product(x.shape.slice(axis))]),
  Floor: plain(tf.floor),
  Gather: gather,
  Gemm: gemm,
  Identity: ([x]) => tf.clone(x),
  LeakyRelu: ([x], { alpha }) => tf.leakyRelu(x, alpha),
  Log: plain(tf.log),
  Log1p: plain(tf.log1p),
  LogSoftmax: alongLast(tf.logSoftmax),
  MatMul: ([a, b]) => (need(a.rank > 1 && b.rank > 1, "a vector"), tf.matMul(a, b)),
  Max: folded(tf.maximum),
  MaxPool: unpadded(tf.maxPool),
  Min: folded(tf.minimum),
  Mul: plain(tf.mul),
  Neg: plain(tf.neg),
  PRelu: plain(tf.prelu),
  Pad: pad,
  Pow: ([x, y]) => tf.pow(x, tf.cast(y, "float32")),
  Reciprocal: plain(tf.reciprocal),
  ReduceLogSumExp: reduction(tf.logSumExp),
  ReduceMax: reduction(tf.max),
  ReduceMean: reduction(tf.mean),
  ReduceMin: reduction(tf.min),
  ReduceProd: reduction(tf.prod),
  ReduceSum: reduction(tf.sum),
  Relu: plain(tf.relu),
  Reshape: ([x, shape], { allowzero }) => tf.reshape(x, shape.map((size, axis) => (size || allowzero ? size : x.shape[axis]))),
  Round: plain(tf.round),
  Selu: plain(tf.selu),
  Sigmoid: plain(tf.sigmoid),
  Sign: plain(tf.sign),
  Sin: plain(tf.sin),
  Sinh: plain(tf.sinh),
  Softmax: alongLast(tf.softmax),
  Softplus: plain(tf.softplus),
  Split: ([x, sizes], { axis }) => (need(sizes, "parts of equal size"), tf.split(x, sizes, axis)),
  Sqrt: plain(tf.sqrt),
  Squeeze: ([x, axes]) => (need(axes?.length !== 0, "no axes"), tf.squeeze(x, axes)),
  Sub: plain(tf.sub),
  Sum: folded(tf.add),
  Tan: plain(tf.tan),
  Tanh: plain(tf.tanh),
  Tile: plain(tf.tile),
  Transpose: ([x], { perm }) => tf.transpose(x, perm),
  Where: plain(tf.where),
};
