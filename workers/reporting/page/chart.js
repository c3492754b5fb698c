// Plots the variants that pass the filter: their share of the source's size against their error.

const MOST_DOTS = 2000;
const LEAST_ERROR = 1e-5;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function drawChart(results) {
  const variants = results.filter((each) => each.error !== undefined).toSorted((a, b) => b.error - a.error);
  const dots = variants.slice(0, MOST_DOTS);
  const width = Math.max(byId("chart").clientWidth, 280);
  const [left, right, top, bottom] = [62, width - 28, 10, 190];

  const power = (each) => Math.log10(Math.max(each.error, LEAST_ERROR));
  const share = (each) => each.bytes_after / each.bytes_before;
  const lowest = Math.floor(Math.min(-2, ...dots.map(power)));
  const highest = Math.ceil(Math.max(-1, ...dots.map(power)));
  const widest = Math.max(1, ...dots.map(share));
  const x = (value) => left + ((right - left) * value) / widest;
  const y = (value) => bottom - ((bottom - top) * (value - lowest)) / (highest - lowest);

  const chart = shape("svg", { viewBox: `0 0 ${width} 232`, role: "img", "aria-label": "Size against error" });
  for (let tick = lowest; tick <= highest; tick++) {
    chart.append(
      shape("line", { x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      shape("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, relativeError(10 ** tick)),
    );
  }
  const label = (value, height, text) => shape("text", { x: x(value), y: height, "text-anchor": "middle" }, text);
  chart.append(...[0, 0.25, 0.5, 0.75, 1].map((tick) => label(tick, bottom + 16, `${100 * tick}%`)));
  chart.append(label(widest / 2, bottom + 34, "Size, as a share of the source's"));
  for (const each of dots) {
    const title = shape("title", {}, `${each.name}: ${size(each.bytes_after)}, error ${relativeError(each.error)}`);
    chart.append(shape("circle", { class: each.variant, cx: x(share(each)), cy: y(power(each)), r: 5 }, title));
  }
  byId("chart").replaceChildren(chart);

  const kinds = [...new Set(dots.map((each) => each.variant))].sort();
  const note = dots.length < variants.length ? ` The ${count(MOST_DOTS)} largest errors are shown.` : "";
  byId("legend").replaceChildren(...kinds.map((kind) => element("span", `status ${kind}`, kind)), note);
}
