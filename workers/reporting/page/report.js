"use strict";
// Draws the table of report.html. Names come from users' files: they reach the page as text nodes only.

const PAGE_SIZE = 100;
const STATUSES = ["failed", "unverified", "cancelled", "verified", "done"];

const byId = (id) => document.getElementById(id);
const headings = [...document.querySelectorAll("th[data-key]")];
const collator = new Intl.Collator("en", { numeric: true });
const integers = new Intl.NumberFormat("en");
const percents = new Intl.NumberFormat("en", { style: "percent", signDisplay: "exceptZero" });

// A name that macOS stored decomposed must match the same name as typed.
const searchable = (text) => text.normalize().toLowerCase();

const jobs = JSON.parse(byId("jobs").textContent);
for (const job of jobs) {
  job.rank = STATUSES.indexOf(job.status);
  job.change = job.nodes_before ? job.nodes_after / job.nodes_before - 1 : undefined;
  job.warnings = (job.details?.warnings ?? []).map((warning) => `warning: ${warning}`);
  job.text = searchable([job.name, job.cause, job.device, ...job.warnings].join("\n"));
}
const view = { key: "rank", direction: 1, page: 0, matches: jobs };

// Formatting

const count = (value) => integers.format(value);
const percent = (value) => percents.format(value).replace("-", "−");
const time = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);

function size(bytes) {
  const units = ["bytes", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), units.length - 1);
  return `${power ? (bytes / 1000 ** power).toFixed(1) : bytes} ${units[power]}`;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function bar(className, share) {
  const node = element("span", `bar ${className}`);
  node.style.width = `${100 * share}%`;
  return node;
}

const numberCell = (value, format) => element("td", "number", value === undefined ? "" : format(value));

// One model's details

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

function detailsRow(job) {
  const { details } = job;
  const facts = [
    `From ${job.source}`,
    job.skipped && "already up to date",
    job.attempts > 1 && `${job.attempts} attempts`,
    details?.difference && `largest difference ${details.difference}`,
  ];
  const cell = element("td", "", element("p", "quiet", facts.filter(Boolean).join(" · ")));
  cell.colSpan = headings.length;
  if (job.cause) cell.append(element("p", "cause", job.cause));
  if (details) {
    cell.append(...job.warnings.map((warning) => element("p", "cause warning", warning)));
    const panels = [
      details.operators.length > 0 && operatorsPanel(details.operators),
      job.status !== "done" &&
        listPanel("Rewrites by pass", "rewrites", details.rewrites.toSorted((a, b) => b[1] - a[1]), count),
      element("div", "", widthsPanel(details.sort), listPanel("Time by stage", "stages", details.stages, time)),
    ];
    cell.append(element("div", "panels", ...panels.filter(Boolean)));
  } else if (job.device) {
    cell.append(element("p", "quiet", `The details are in ${job.name}.json, beside the result.`));
  }
  return element("tr", "details", cell);
}

// The table

function jobRow(job) {
  const opener = element("button", "name", job.name);
  opener.setAttribute("aria-expanded", false);
  const status = element("td", "", element("span", `status ${job.status}`, job.status));
  if (job.warnings.length) status.append(element("span", "status warning", "warning"));
  const row = element(
    "tr",
    "job",
    element("td", "", opener),
    status,
    numberCell(job.nodes_before, count),
    numberCell(job.nodes_after, count),
    numberCell(job.change, percent),
    numberCell(job.bytes_before, size),
    numberCell(job.bytes_after, size),
    element("td", "", job.device ?? ""),
    numberCell(job.seconds, time),
  );
  row.addEventListener("click", () => {
    const open = opener.getAttribute("aria-expanded") === "true";
    opener.setAttribute("aria-expanded", !open);
    if (open) row.nextElementSibling.remove();
    else row.after(detailsRow(job));
  });
  return row;
}

function showPage(page) {
  view.page = page;
  const first = page * PAGE_SIZE;
  const shown = view.matches.slice(first, first + PAGE_SIZE);
  const total = view.matches.length;
  byId("rows").replaceChildren(...shown.map(jobRow));
  byId("range").textContent = total
    ? `${count(first + 1)}–${count(first + shown.length)} of ${count(total)}`
    : "Nothing matches";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE_SIZE >= total;
}

function filter() {
  const words = searchable(byId("search").value).split(/\s+/);
  const status = byId("status").value;
  view.matches = jobs.filter(
    (job) => (!status || job.status === status) && words.every((word) => job.text.includes(word)),
  );
  showPage(0);
}

function sortBy(key, direction) {
  Object.assign(view, { key, direction });
  jobs.sort(({ [key]: a }, { [key]: b }) => {
    // Jobs without figures come last in either direction.
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
  });
  for (const heading of headings) {
    const order = direction > 0 ? "ascending" : "descending";
    heading.setAttribute("aria-sort", heading.dataset.key === key ? order : "none");
  }
  filter();
}

function turnPage(step) {
  showPage(view.page + step);
  byId("models").scrollIntoView();
}

for (const status of STATUSES) {
  const total = jobs.filter((job) => job.status === status).length;
  if (total) byId("status").add(new Option(`${status} (${count(total)})`, status));
}
for (const heading of headings) {
  const { key } = heading.dataset;
  heading.addEventListener("click", () => sortBy(key, key === view.key ? -view.direction : 1));
}
for (const button of document.querySelectorAll("[data-show]")) {
  button.addEventListener("click", () => {
    byId("search").value = "";
    byId("status").value = button.dataset.show;
    filter();
    byId("models").scrollIntoView();
  });
}
byId("search").addEventListener("input", filter);
byId("status").addEventListener("change", filter);
byId("previous").addEventListener("click", () => turnPage(-1));
byId("next").addEventListener("click", () => turnPage(1));
sortBy("rank", 1);
