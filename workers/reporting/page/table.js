// Draws the table of results. The view lives in the URL, so Back, Reload and a copied link all restore it.

const PAGE_SIZE = 100;
const STATUSES = ["failed", "unverified", "cancelled", "verified", "variant", "done"];
const FORMATS = {
  nodes_before: count,
  nodes_after: count,
  node_change: percent,
  bytes_before: size,
  bytes_after: size,
  change: percent,
  bytes_saved: size,
  error: relativeError,
  seconds: time,
};
const DEFAULT_VIEW = { search: "", status: "", sort: "rank", order: "ascending", page: "1", open: "" };

const headings = [...document.querySelectorAll("th[data-key]")];
const collator = new Intl.Collator("en", { numeric: true });
const { columns, rows: results } = JSON.parse(byId("results").textContent);
let view = DEFAULT_VIEW;
let matches = results;

// A name that macOS stored decomposed must match the same name as typed.
const searchable = (text) => text.normalize().toLowerCase();
const growth = (before, after) => (before ? after / before - 1 : undefined);

results.forEach((result, index) => {
  result.id = String(index);
  // Variants follow their main result, which comes just before them.
  result.rank = result.variant ? results[index - 1].rank : STATUSES.indexOf(result.status);
  result.node_change = growth(result.nodes_before, result.nodes_after);
  result.change = growth(result.bytes_before, result.bytes_after);
  result.warnings = (result.details?.warnings ?? []).map((warning) => `warning: ${warning}`);
  const skipped = result.skipped ? "skipped up to date" : "";
  result.text = searchable([result.name, result.variant, skipped, result.cause, result.device, ...result.warnings].join("\n"));
});

// The view

function readView() {
  view = { ...DEFAULT_VIEW, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  if (!headings.some((heading) => heading.dataset.key === view.sort)) view.sort = DEFAULT_VIEW.sort;
  if (!results.some((result) => result.status === view.status)) view.status = "";
  byId("search").value = view.search;
  byId("status").value = view.status;
  draw();
}

function keepView(changes, { isStep }) {
  view = { ...view, ...changes };
  const unusual = Object.entries(view).filter(([name, value]) => value !== DEFAULT_VIEW[name]);
  history[isStep ? "pushState" : "replaceState"](null, "", `#${new URLSearchParams(unusual)}`);
}

function changeView(changes, isStep = true) {
  keepView({ page: "1", ...changes }, { isStep });
  draw();
}

const openIds = () => new Set(view.open.split(",").filter(Boolean));

// Drawing

function resultRow(result) {
  const opener = element("button", "name", result.name);
  const status = element("td", "", element("span", `status ${result.variant ?? result.status}`, result.variant ?? result.status));
  if (result.warnings.length) status.append(element("span", "status warning", "warning"));
  const figures = headings.slice(2).map((heading) => {
    const { key } = heading.dataset;
    const cell = key === "seconds" && result.skipped ? numberCell("up to date", String) : numberCell(result[key], FORMATS[key]);
    cell.dataset.label = heading.textContent;
    return cell;
  });
  const row = element("tr", result.variant ? "job derived" : "job", element("td", "", opener), status, ...figures);
  const isOpen = openIds().has(result.id);
  opener.setAttribute("aria-expanded", isOpen);
  row.addEventListener("click", () => {
    const open = openIds();
    if (open.delete(result.id)) row.nextElementSibling.remove();
    else {
      open.add(result.id);
      row.after(detailsRow(result, headings.length));
    }
    opener.setAttribute("aria-expanded", open.has(result.id));
    opener.focus({ preventScroll: true });
    keepView({ open: [...open].join(",") }, { isStep: false });
  });
  return isOpen ? [row, detailsRow(result, headings.length)] : [row];
}

function matching() {
  const words = searchable(view.search).split(/\s+/);
  // A status is matched whole, or "verified" would find the unverified too.
  const has = (result, word) => (STATUSES.includes(word) ? result.status === word : result.text.includes(word));
  const direction = view.order === "descending" ? -1 : 1;
  return results
    .filter((result) => (!view.status || result.status === view.status) && words.every((word) => has(result, word)))
    .sort(({ [view.sort]: a }, { [view.sort]: b }) => {
      // Rows without the figure come last in either direction.
      if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
      return direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
    });
}

const lastPage = () => Math.max(1, Math.ceil(matches.length / PAGE_SIZE));
const currentPage = () => Math.min(Math.max(parseInt(view.page) || 1, 1), lastPage());

function drawRows(first, most) {
  const shown = matches.slice(first, first + most);
  byId("rows").replaceChildren();
  for (const result of shown) byId("rows").append(...resultRow(result));
  byId("range").textContent = shown.length
    ? `${count(first + 1)}–${count(first + shown.length)} of ${count(matches.length)}`
    : "Nothing matches";
}

function draw() {
  matches = matching();
  drawRows((currentPage() - 1) * PAGE_SIZE, PAGE_SIZE);
  byId("previous").disabled = currentPage() === 1;
  byId("next").disabled = currentPage() === lastPage();
  for (const heading of headings) {
    heading.setAttribute("aria-sort", heading.dataset.key === view.sort ? view.order : "none");
  }
  if (byId("chart")) drawChart(matches);
}

// Controls

function turnPage(step) {
  changeView({ page: String(currentPage() + step) });
  byId("models").scrollIntoView();
  byId("rows").querySelector("button").focus({ preventScroll: true });
}

function download() {
  const line = (cells) => `${cells.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",")}\r\n`;
  const lines = [columns, ...matches.map((result) => result.cells)].map(line);
  const link = element("a", "");
  link.href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  link.download = "jobs.csv";
  link.click();
}

function unfold(causes) {
  const template = causes.querySelector("template");
  template?.replaceWith(template.content);
}

for (const status of STATUSES) {
  const total = results.filter((result) => result.status === status).length;
  if (total) byId("status").add(new Option(`${status} (${count(total)})`, status));
}
for (const heading of headings) {
  const { key } = heading.dataset;
  heading.addEventListener("click", () =>
    changeView({ sort: key, order: key === view.sort && view.order === "ascending" ? "descending" : "ascending" }),
  );
}
for (const button of document.querySelectorAll("[data-show]")) {
  button.addEventListener("click", () => {
    keepView({ search: "", status: button.dataset.show, page: "1" }, { isStep: true });
    readView();
    byId("models").scrollIntoView();
    byId("status").focus({ preventScroll: true });
  });
}
for (const causes of document.querySelectorAll("details")) causes.addEventListener("toggle", () => unfold(causes));
byId("search").addEventListener("input", () => changeView({ search: byId("search").value }, !view.search));
byId("status").addEventListener("change", () => changeView({ status: byId("status").value }));
byId("previous").addEventListener("click", () => turnPage(-1));
byId("next").addEventListener("click", () => turnPage(1));
byId("download").addEventListener("click", download);
addEventListener("popstate", readView);
addEventListener("resize", () => byId("chart") && drawChart(matches));
addEventListener("beforeprint", () => {
  drawRows(0, matches.length);
  for (const causes of document.querySelectorAll("details")) {
    unfold(causes);
    causes.open = true;
  }
});
addEventListener("afterprint", draw);
readView();
