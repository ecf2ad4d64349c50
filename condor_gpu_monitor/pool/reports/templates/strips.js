
// The strips: one for each GPU, with a character for each step of time. strips.py describes the data.
const holder = document.getElementById("strips");
if (holder) {
  const data = JSON.parse(holder.dataset.strips);
  const readout = document.getElementById("readout");
  const hint = readout.textContent;
  const search = document.getElementById("search");
  const add = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));
  const causeOf = (code) => data.causes[code.charCodeAt(0) - 97];

  // A thick strip has four rows of pixels, so that a job's step shows its use in quarters. A thin one has
  // one, and neighbours round differently, so that together they show the right part as used.
  function paint(canvas, strips, pitch) {
    const style = getComputedStyle(holder);
    const colours = new Map(data.causes.map(([name]) => [name, style.getPropertyValue("--" + name)]));
    Object.assign(canvas, { width: data.times.length - 1, height: strips.length * pitch });
    const context = canvas.getContext("2d");
    const height = Math.min(pitch, 4);
    const fill = (name, ...box) => { context.fillStyle = colours.get(name); context.fillRect(...box); };
    strips.forEach((strip, row) => {
      for (const { 0: same, 1: code, index } of strip.steps.matchAll(/([^.])\1*/g)) {
        const used = code <= "4" ? Math.floor((code * height + row % 4) / 4) : 0;
        fill(code <= "4" ? "idle" : causeOf(code)[0], index, row * pitch, same.length, height - used);
        fill("used", index, row * pitch + height - used, same.length, used);
      }
    });
    canvas.onpointermove = ({ offsetX, offsetY }) => {
      const strip = strips[Math.floor(offsetY / canvas.clientHeight * strips.length)];
      const step = Math.floor(offsetX / canvas.clientWidth * canvas.width);
      const code = strip?.steps[step];
      if (!code) return;
      const what = code === "." ? "no record" : code <= "4" ? `a job, about ${25 * code}% busy` : causeOf(code)[1];
      const owner = data.owners[strip.owners?.[step]]?.replace(/^\((.*)\)$/, "$1");
      readout.textContent = `${strip.gpu} on ${strip.machine}, from ${data.times[step]}: ${what}${owner ? ` (${owner})` : ""}`;
    };
    canvas.onpointerleave = () => { readout.textContent = hint; };
  }

  // A few GPUs have thick strips, by machine. Many have thin ones, in panels of one model each.
  function draw() {
    const wanted = search?.value.trim().toLowerCase() ?? "";
    const all = data.strips.map(([machine, model, gpu, steps, owners]) => ({ machine, model, gpu, steps, owners }));
    const found = all.filter((it) => `${it.machine} ${it.model} ${it.gpu}`.toLowerCase().includes(wanted));
    const few = found.length <= data.few;
    const most = few ? Infinity : Math.max(80, Math.ceil(found.length / 12));
    const groups = [];
    for (const strip of found) {
      const last = groups.at(-1);
      const moved = last?.at(-1).machine !== strip.machine;
      if (last?.[0].model === strip.model && !(moved && (few || last.length >= most))) last.push(strip);
      else groups.push([strip]);
    }
    holder.replaceChildren(found.length ? "" : "No GPU has such a name.");
    holder.className = few ? "few" : "many";
    groups.forEach((strips, number) => {
      const [{ machine, model }, last] = [strips[0], strips.at(-1).machine];
      if (few && groups[number - 1]?.[0].model !== model) add(holder, "h3", { textContent: model });
      const panel = add(holder, "div", {});
      if (!few) add(panel, "h3", { textContent: model });
      add(panel, "span", { textContent: last === machine ? machine : `${machine} to ${last}` });
      const canvas = add(panel, "canvas", { role: "img", ariaLabel: `${strips.length} GPUs from ${machine} on` });
      canvas.style.height = `${strips.length * (few ? 10 : found.length > 1500 ? 1 : 2)}px`;
      paint(canvas, strips, few ? 5 : 1);
    });
  }
  search?.addEventListener("input", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  draw();
}
