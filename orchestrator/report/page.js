"use strict";
const PANELS = 6, ROWS = 50, NAMES = 24, LETTER_PX = 7;
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "star"];
const SIGNS = ["●", "■", "◆", "▲", "▼", "✚", "✖", "★"];
// A sandboxed frame, such as MLflow's preview, drops a download and gives no sign of it.
const CAN_SAVE = window.self === window.top;
let data, pointsById;

async function unpack(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), c => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Plotly reads tags in a text, and these texts are the user's.
const plain = text => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const greyOf = kind => ({guide: "black", baseline: data.looks.pale}[kind] ?? data.looks.grey);
const colourOf = series => data.looks.colours[series.colour % data.looks.colours.length] ?? greyOf(series.kind);
const strokesOf = series => data.looks.dashes[series.dash % data.looks.dashes.length].map(length => 2 * length);
const isUnder = (series, label) => series.label === label || series.detail === label;

function shown(value) {
  if (typeof value !== "number") return String(value ?? "");
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return value.toFixed(0);
  // A sparsity of 0.99995 must not read as 1.
  const nines = value > 0.99 && value < 1 ? Math.floor(-Math.log10(1 - value)) : 0;
  return String(+value.toPrecision(Math.max(4, nines + 2)));
}

// As many clauses on a line as fit that many letters.
function wrapped(clauses, letters) {
  const lines = [];
  for (const clause of clauses) {
    if (lines.length && lines.at(-1).length + clause.length + 2 <= letters) lines.push(`${lines.pop()}, ${clause}`);
    else lines.push(clause.length > letters ? `…${clause.slice(1 - letters)}` : clause);
  }
  return lines.map(plain);
}

function tip(id) {
  const row = pointsById.get(id), columns = data.points.columns;
  const lines = columns.map((key, at) => row[at] === null || row[at] === false || key === "status" ? "" : `${key}: ${shown(row[at])}`);
  return lines.filter(Boolean).map(plain).join("<br>");
}

function tracesOf(series, panel) {
  const {x, y, kind, low, high} = series, color = colourOf(series);
  const line = {color, dash: strokesOf(series).map(length => `${length}px`).join(",") || "solid"};
  const name = plain([series.label, series.detail].filter(Boolean).join(", "));
  const base = {x, y, name, line, marker: {color}, mode: "lines", hoverinfo: "x+y+name", showlegend: false};
  if (series.points) Object.assign(base, {hovertext: series.points.map(tip), hoverinfo: "text"});
  if (kind === "guide") return [{...base, hoverinfo: "skip", line: {...line, width: 1}}];
  if (kind === "baseline") return [{...base, opacity: series.colour === undefined ? 1 : 0.4, line: {...line, width: 3.5}}];
  if (kind === "crosses") return [{...base, mode: "markers", marker: {color, symbol: "x-thin-open", size: 8}}];
  if (kind === "steps") return [{...base, line: {...line, shape: "hv"}}];
  if (!series.texts && (kind === "bars" || kind === "cells")) return [{...base, mode: "markers", marker: {color, symbol: "square", size: 12}}];
  if (kind === "bars") return [{...base, type: "bar", orientation: "h", width: 0.7, hovertext: series.texts.map(plain), hoverinfo: "x+text"}];
  if (kind === "cells") return [{...base, type: "bar", y: y.map(() => 0.94), base: y.map(v => v - 0.47), width: 0.96,
    hovertext: series.texts.map((text, at) => `${name}: ${plain(text)}<br>${base.hovertext[at]}`),
    text: series.texts.map(text => plain(text).replace("\n", "<br>")),
    textposition: "inside", insidetextanchor: "middle", textangle: 0, textfont: {color: "white"}}];

  const crowded = x.length > (kind === "line" ? 30 : 300), symbol = SYMBOLS[series.marker % SYMBOLS.length], traces = [];
  const fill = series.hollow ? series.hollow.map(hollow => hollow ? "white" : color) : color;
  Object.assign(base, {
    mode: kind !== "line" ? "markers" : crowded || !symbol ? "lines" : "lines+markers",
    marker: crowded ? {color, size: 3, opacity: 0.5} : {color: fill, symbol, size: 8, line: {color, width: 1.3}},
  });
  if (low && kind === "line") {
    traces.push({x: [...x, ...[...x].reverse()], y: [...high, ...[...low].reverse()], mode: "none", fill: "toself", fillcolor: color + "26", hoverinfo: "skip", showlegend: false});
  } else if (low && !crowded) {
    const values = panel.y.names ? x : y;
    base[panel.y.names ? "error_x" : "error_y"] = {
      array: high.map((end, at) => end - values[at]), arrayminus: low.map((end, at) => values[at] - end), color, width: 0, thickness: 1.3};
  }
  if (series.crossing !== undefined) {
    traces.push({x: [series.crossing], y: [1], mode: "markers", marker: {color, symbol: "circle-open", size: 15, line: {width: 2}},
      hovertext: `${name}: break-even at ${+(100 * shown(series.crossing)).toPrecision(12)}%`, hoverinfo: "text", showlegend: false});
  }
  return [...traces, base];
}

function axisOf(axis, downwards) {
  const made = {title: {text: plain(axis.label), standoff: 6}, automargin: true, zeroline: false, showline: true, gridcolor: "#eaeef2"};
  if (axis.names) {
    const step = Math.ceil(axis.names.length / NAMES), places = [...axis.names.keys()].filter(at => at % step === 0);
    const range = [-0.5, axis.names.length - 0.5];
    return {...made, showgrid: false, tickvals: places, ticktext: places.map(at => plain(axis.names[at])), range: downwards ? range.reverse() : range};
  }
  made.type = axis.scale === "log" ? "log" : "linear";
  made.tickformat = axis.scale === "share" ? ".8~%" : ",.10~r";
  if (axis.ticks) Object.assign(made, {tickmode: "array", tickvals: axis.ticks});
  if (axis.limits) made.range = axis.scale === "log" ? axis.limits.map(Math.log10) : axis.limits;
  return made;
}

// An axis's own ticks suit its own range. For any other, Plotly chooses them.
function followZoom(place, panel) {
  place.on("plotly_relayout", () => {
    for (const [name, axis] of [["xaxis", panel.x], ["yaxis", panel.y]].filter(([, axis]) => axis.ticks)) {
      const now = place.layout[name], home = axisOf(axis).range;
      const isHome = home ? home.every((end, at) => Math.abs(end - now.range[at]) < 1e-9) : now.autorange;
      const tickmode = isHome ? "array" : "auto";
      if (now.tickmode !== tickmode) Plotly.relayout(place, {[`${name}.tickmode`]: tickmode});
    }
  });
}

// The page has one legend and one setting for all panels, and a saved panel needs its own.
function save(place, chart, panel, visible) {
  const entries = chart.legend.filter(entry => visible.some(series => isUnder(series, entry.label)));
  const keys = entries.map(entry => ({...tracesOf({...entry, x: [null], y: [null]}, panel).at(-1), showlegend: true}));
  for (const [name, size, field] of [["noisy", 8, "hollow"], ["break-even", 15, "crossing"]]) {
    const marker = {color: data.looks.grey, symbol: "circle-open", size};
    if (visible.some(series => field in series)) keys.push({x: [null], y: [null], name, mode: "markers", marker});
  }
  const title = wrapped([...Object.values(panel.where), ...data.setting.split(", ")], 110), t = 30 + 16 * title.length;
  const layout = {...place.layout, showlegend: true, title: {...place.layout.title, text: title.join(",<br>")}, margin: {...place.layout.margin, t}};
  const height = Math.max(place.layout.height, 20 * keys.length) + t;
  return Plotly.downloadImage({data: [...place.data, ...keys], layout}, {format: "svg", filename: chart.name, width: 860, height});
}

// That of the names under a panel if they are too long to stand side by side, and otherwise 0.
function rotatedHeight(panel, width) {
  const longest = axis => LETTER_PX * (axis.names ?? []).reduce((most, name) => Math.max(most, name.length), 0);
  const needed = longest(panel.x) * Math.min(panel.x.names?.length ?? 0, NAMES);
  return needed > width - longest(panel.y) - 60 ? longest(panel.x) : 0;
}

function drawPanel(place, chart, panel, hidden) {
  const title = wrapped(Object.values(panel.where), Math.floor(place.clientWidth / LETTER_PX)), top = 30 + 16 * title.length;
  const visible = panel.series.filter(series => !hidden.has(series.label) && !hidden.has(series.detail));
  const download = {name: "save", title: "Download as SVG", icon: Plotly.Icons.camera, click: () => save(place, chart, panel, visible)};
  const step = panel.series[0].kind === "cells" ? 40 : 28, below = rotatedHeight(panel, place.clientWidth);
  Plotly.newPlot(place, visible.flatMap(series => tracesOf(series, panel)), {
    title: {text: title.join(",<br>"), font: {size: 12}, y: 1, yanchor: "top", pad: {t: 20}},
    height: top + below + (panel.y.names ? 90 + step * panel.y.names.length : 330), margin: {l: 10, r: 24, t: top, b: 10},
    xaxis: {...axisOf(panel.x, false), tickangle: below ? -90 : "auto"}, yaxis: axisOf(panel.y, true),
    showlegend: false, barmode: "overlay", hovermode: "closest", hoverlabel: {align: "left"}, font: {family: "system-ui, sans-serif"},
  }, {responsive: true, displaylogo: false, showSendToCloud: false, doubleClick: "reset",
      modeBarButtons: [[...CAN_SAVE ? [download] : [], "zoom2d", "pan2d", "resetScale2d"]]});
  followZoom(place, panel);
}

function signOf(entry) {
  const {kind} = entry, colour = colourOf(entry), width = {guide: 1, baseline: 3.5}[kind] ?? 2;
  const line = `<path d="M0 8H40" stroke="${colour}" stroke-width="${width}" stroke-dasharray="${strokesOf(entry)}"/>`;
  const sign = {crosses: "×", bars: "■", cells: "■", steps: ""}[kind] ?? SIGNS[entry.marker % SIGNS.length] ?? "";
  const isLine = ["line", "steps", "baseline", "guide"].includes(kind), length = isLine ? 40 : 16;
  return `<svg width="${length}" height="16" aria-hidden="true">${isLine ? line : ""}
    <text x="${length / 2}" y="12" text-anchor="middle" font-size="13" fill="${colour}">${sign}</text></svg>`;
}

// Returns a function that gives the current page of a list, and says so beside its buttons.
function pager(controls, size, noun, redraw) {
  let first = 0;
  const turn = (textContent, by) => add(controls, "button", {textContent, onclick() { first += by; redraw(false); }});
  const back = turn("Previous", -size), next = turn("Next", size), note = add(controls, "span", {className: "count"});
  return (items, restart) => {
    if (restart) first = 0;
    back.hidden = next.hidden = items.length <= size;
    back.disabled = first === 0;
    next.disabled = first + size >= items.length;
    note.textContent = !items.length ? `no ${noun} match` : back.hidden ? ""
      : `${noun} ${first + 1} to ${Math.min(first + size, items.length)} of ${items.length}`;
    return items.slice(first, first + size);
  };
}

function addSection(id, title, caption) {
  const section = add(document.body, "section", {id});
  add(section, "h2", {textContent: title});
  add(section, "p", {textContent: caption});
  // A link to a fragment would leave MLflow's preview.
  add(document.querySelector("nav"), "a", {textContent: title, onclick: () => section.scrollIntoView()});
  return section;
}

function addChart(chart) {
  const section = addSection(chart.name, chart.title, chart.caption), hidden = new Set(), menus = new Map();
  const controls = add(section, "div", {className: "controls"});
  for (const key of chart.panels.length > PANELS ? new Set(chart.panels.flatMap(panel => Object.keys(panel.where))) : []) {
    const menu = add(add(controls, "label", {textContent: `${key} `}), "select", {onchange: () => draw(true)});
    const values = [...new Set(chart.panels.map(panel => panel.where[key]))].filter(value => value !== undefined);
    for (const value of ["", ...values]) add(menu, "option", {value, textContent: value || "any"});
    menus.set(key, menu);
  }
  const page = pager(controls, PANELS, "panels", draw);
  const legend = add(section, "div", {className: "controls legend"}), grid = add(section, "div", {className: "panels"});

  function draw(restart) {
    const panels = page(chart.panels.filter(panel => [...menus].every(([key, menu]) => !menu.value || panel.where[key] === menu.value)), restart);
    legend.replaceChildren();
    for (const entry of chart.legend.filter(entry => panels.some(panel => panel.series.some(series => isUnder(series, entry.label))))) {
      const onclick = () => { hidden.delete(entry.label) || hidden.add(entry.label); draw(false); };
      const button = add(legend, "button", {innerHTML: signOf(entry), onclick});
      button.append(entry.label);
      button.setAttribute("aria-pressed", !hidden.has(entry.label));
    }
    for (const place of grid.children) Plotly.purge(place);
    grid.replaceChildren();
    grid.style.setProperty("--count", panels.length);
    panels.map(() => add(grid, "div")).forEach((place, at) => drawPanel(place, chart, panels[at], hidden));
  }
  draw(true);
}

// A value is met by its text in any case, or by an equal number, which may be a percentage.
function equals(value, wanted) {
  if (shown(value).toLowerCase() === wanted) return true;
  const number = wanted.endsWith("%") ? wanted.slice(0, -1) / 100 : wanted ? +wanted : NaN;
  return typeof value === "number" && [value, +shown(value)].some(own => Math.abs(own - number) <= 1e-12 * Math.abs(number));
}

// KEY=A,B takes a key or its last part, as sparsity for mask.sparsity. Any other word is looked for in every cell.
function testOf(word, keys) {
  const shared = Object.entries(data.shared), [, key, wanted] = word.match(/^([^=]+)=(.*)$/) ?? [];
  if (!key) {
    if (shared.some(([, value]) => typeof value === "string" && equals(value, word))) return () => true;
    const has = (value, at) => keys[at] === "run_id" ? word.length >= 6 && value?.startsWith(word) : shown(value).toLowerCase().includes(word);
    return row => row.some(has);
  }
  const isKey = name => `.${name.toLowerCase()}`.endsWith(`.${key}`);
  const isWanted = value => [wanted, ...wanted.split(",").filter(Boolean)].some(one => equals(value, one));
  const places = [...keys.keys()].filter(at => isKey(keys[at]));
  if (!places.length) return () => shared.some(([name, value]) => isKey(name) && isWanted(value));
  return row => places.some(at => isWanted(row[at]));
}

function addTable(id, title, caption, {columns, keys, rows}) {
  const section = addSection(id, title, caption), controls = add(section, "div", {className: "controls"});
  const filter = add(controls, "input", {type: "search", placeholder: "filter, as in block=16,64", hidden: rows.length <= 10, oninput: () => draw(true)});
  const page = pager(controls, ROWS, "rows", draw), table = add(add(section, "div", {className: "scroll"}), "table");
  const head = add(add(table, "thead"), "tr"), body = add(table, "tbody");
  const classOf = key => ["speedup", "error", "note"].includes(key) ? key : "";
  let sorted = -1, direction = 1;
  columns.forEach((textContent, at) => add(head, "th", {textContent, className: classOf(textContent), onclick() {
    direction = sorted === at ? -direction : 1;
    sorted = at;
    const order = (a, b) => typeof a === "number" && typeof b === "number" ? a - b : String(a).localeCompare(String(b), "en", {numeric: true});
    rows.sort((a, b) => (a[at] === null) - (b[at] === null) || direction * order(a[at], b[at]));
    draw(true);
  }}));

  function draw(restart) {
    const words = filter.value.toLowerCase().replace(/\s*([=,])\s*/g, "$1").split(/\s+/).filter(Boolean);
    const tests = words.map(word => testOf(word, keys));
    body.replaceChildren();
    for (const row of page(rows.filter(row => tests.every(test => test(row))), restart)) {
      const line = add(body, "tr");
      columns.forEach((key, at) => add(line, "td", {
        textContent: shown(row[at]), title: row[at] ?? "", className: `${classOf(key)} ${typeof row[at] === "number" ? "number" : ""}`}));
    }
  }
  draw(true);
}

(async () => {
  add(document.head, "script", {textContent: await unpack("plotly")});
  data = JSON.parse(await unpack("data"));
  pointsById = new Map(data.points.rows.map(row => [row[0], row]));
  const hint = CAN_SAVE ? [] : ["This frame can't save files. To save a chart, download this page and open it."];
  for (const textContent of [data.setting, ...data.summary, ...hint]) add(document.body, "p", {textContent});
  add(document.body, "nav");
  for (const chart of data.charts) {
    addChart(chart);
    if (chart.name === "speedup_vs_sparsity" && data.breakEvens.rows.length) {
      const caption = "The sparsity from which a kernel is faster than its dense baseline. It is not reached where the kernel is slower at its highest sparsity.";
      addTable("break_even", "Break-even sparsity", caption, data.breakEvens);
    }
    await new Promise(resolve => setTimeout(resolve));
  }
  addTable("points", "Points", "A click on a heading sorts.", data.points);
  document.body.dataset.ready = "true";
})();
