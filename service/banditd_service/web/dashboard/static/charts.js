// Draws the numbers of charts.py with plotly.js, which is loaded only for a page that has a chart.
"use strict";

const PLOTLY_URL = document.currentScript.dataset.plotly;
const FIGURES = { share: shareFigure, regret: regretFigure };
const LONGEST_LABEL = 32;

const drawn = new WeakMap();
let plotlyScript;

function drawCharts() {
  for (const element of document.querySelectorAll(".chart")) {
    if (!window.Plotly) return loadPlotly();
    const { kind, chart } = element.dataset;
    if (drawn.get(element) === chart) continue;
    drawn.set(element, chart);
    const config = { displayModeBar: false, responsive: true };
    Plotly.react(element, { ...FIGURES[kind](JSON.parse(chart)), config });
  }
}

function loadPlotly() {
  if (plotlyScript?.isConnected) return;
  plotlyScript = document.createElement("script");
  plotlyScript.src = PLOTLY_URL;
  plotlyScript.onload = drawCharts;
  plotlyScript.onerror = () => plotlyScript.remove(); // the next refresh tries again
  document.head.append(plotlyScript);
}

function shareFigure({ times_ms, arms }) {
  const x = times_ms.map(localTime);
  return {
    data: arms.map((arm) => ({
      x,
      y: arm.y,
      name: label(arm.name),
      mode: "lines",
      stackgroup: "arms",
      line: { shape: "hv", width: 0, color: colour(arm.key) },
      fillcolor: `${colour(arm.key)}d9`,
      hovertemplate: "%{y:.1%}",
    })),
    layout: layout({ type: "date" }, { range: [0, 1], tickformat: ".0%" }),
  };
}

function regretFigure({ rounds, bands, bounds }) {
  const curve = (line, dash) => ({
    x: rounds,
    y: line.y,
    name: label(line.name),
    mode: line.y.filter((y) => y !== null).length > 1 ? "lines" : "markers", // a lone point has no line
    line: { color: colour(line.key), width: 2, dash },
    hovertemplate: "%{y:,.3~r}",
  });
  const shade = (band) => ({
    x: [...rounds, ...[...rounds].reverse()],
    y: [...band.upper, ...[...band.lower].reverse()],
    mode: "none",
    fill: "toself",
    fillcolor: `${colour(band.key)}26`,
    hoverinfo: "skip",
  });
  const estimate = (band) => ({
    ...curve(band, "solid"),
    customdata: band.lower.map((lower, point) => [lower, band.upper[point]]),
    hovertemplate: "%{y:,.3~r} (%{customdata[0]:,.3~r} to %{customdata[1]:,.3~r})",
  });
  return {
    data: [...bands.map(shade), ...bounds.map((line) => curve(line, "dot")), ...bands.map(estimate)],
    layout: layout(
      { title: { text: "Decisions", font: { size: 12 }, standoff: 4 }, hoverformat: ",d" },
      { rangemode: "tozero" },
    ),
  };
}

function layout(xaxis, yaxis) {
  const axis = { fixedrange: true, automargin: true, zeroline: false, ticklabelstandoff: 6 };
  const isPhone = matchMedia("(max-width: 480px)").matches;
  return {
    xaxis: { ...axis, showgrid: false, tickangle: 0, nticks: isPhone ? 3 : 5, ...xaxis },
    yaxis: { ...axis, gridcolor: colour("rule"), nticks: 6, ...yaxis },
    font: { family: getComputedStyle(document.body).fontFamily, color: colour("quiet") },
    margin: { t: 10, r: 12, b: 44, l: 44 },
    showlegend: false, // the page has its own, which wraps
    dragmode: false,
    hovermode: isPhone ? false : "x unified", // the label would be wider than the chart
    hoverlabel: { namelength: -1, bordercolor: colour("rule") },
  };
}

// plotly reads tags, entities, %{templates} and $TeX$ in labels, but not what an entity stands for.
function label(name) {
  const letters = [...name];
  const short = letters.length > LONGEST_LABEL ? `${letters.slice(0, LONGEST_LABEL).join("")}…` : name;
  return short.replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);
}

// plotly knows no time zones: it shows the clock time that it is given.
function localTime(ms) {
  return new Date(ms - new Date(ms).getTimezoneOffset() * 60000).toISOString().slice(0, -1);
}

function colour(key) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${key}`).trim();
}
