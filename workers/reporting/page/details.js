// Draws the details of one result.

function panel(title, ...content) {
  return element("div", "", element("h3", "", title), ...content);
}

function operatorsPanel(operators) {
  const most = operators.reduce((largest, [, before, after]) => Math.max(largest, before, after), 1);
  const rows = operators
    .toSorted((a, b) => b[1] - a[1] || b[2] - a[2])
    .map(([name, before, after]) =>
      element(
        "tr",
        before === after ? "quiet" : "",
        element("td", "name", name),
        numberCell(before, count),
        numberCell(after, count),
        element("td", "bars", bar("before", before / most), bar("after", after / most)),
      ),
    );
  return panel("Operators, before and after", element("table", "operators", ...rows));
}

function listPanel(title, className, pairs, format) {
  const rows = pairs.map(([name, value]) => element("tr", "", element("td", "name", name), numberCell(value, format)));
  return panel(title, rows.length ? element("table", className, ...rows) : element("p", "quiet", "None"));
}

function widthsPanel(sort) {
  const caption = `Levels: ${count(sort.levels)}, widest: ${count(sort.widest_level)}`;
  const columns = sort.widths.map((width) => {
    const column = element("span", "");
    column.style.height = `${(100 * width) / sort.widest_level}%`;
    column.title = count(width);
    return column;
  });
  const chart = element("div", "widths", ...columns);
  chart.setAttribute("role", "img");
  chart.setAttribute("aria-label", caption);
  const device = `Sorted on ${sort.device}: ${sort.reason}`;
  return panel("Width by level", chart, element("p", "quiet", caption), element("p", "quiet", device));
}

// The page lies in DEST/_batches/ID.
function fileLink(path) {
  const link = element("a", "name", path);
  link.href = `../../${path.split("/").map(encodeURIComponent).join("/")}`;
  return link;
}

function facts(result) {
  const { details } = result;
  const folder = result.name.slice(0, result.name.lastIndexOf("/") + 1);
  const isStored = result.bytes_after !== undefined;
  const pairs = [
    ["Source", result.source],
    ["Result", isStored && fileLink(result.name)],
    ...result.side_files.map((name) => ["Side file", fileLink(folder + name)]),
    ["Report", result.report_name && fileLink(folder + result.report_name)],
    ["Options", details?.flags.length && element("code", "", details.flags.join(" "))],
    ["Attempts", result.attempts > 1 && count(result.attempts)],
    ["Largest difference", details?.difference],
    ["Relative error", result.error !== undefined && relativeError(result.error)],
    ["Latency", details?.latency && `${details.latency.toFixed(2)} of the original's`],
  ];
  const shown = pairs.filter(([, value]) => value);
  return element("dl", "facts", ...shown.flatMap(([term, value]) => [element("dt", "", term), element("dd", "name", value)]));
}

function detailsRow(result, columns) {
  const { details } = result;
  const cell = element("td", "", facts(result));
  cell.colSpan = columns;
  if (result.cause) cell.append(element("p", "cause", result.cause));
  if (details) {
    cell.append(...result.warnings.map((warning) => element("p", "cause warning", warning)));
    const stages = result.skipped ? "Time by stage, in an earlier batch" : "Time by stage";
    const panels = [
      details.operators.length > 0 && operatorsPanel(details.operators),
      result.status !== "done" &&
        listPanel("Rewrites by pass", "rewrites", details.rewrites.toSorted((a, b) => b[1] - a[1]), count),
      element("div", "", widthsPanel(details.sort), listPanel(stages, "stages", details.stages, time)),
    ];
    cell.append(element("div", "panels", ...panels.filter(Boolean)));
  }
  return element("tr", "details", cell);
}
