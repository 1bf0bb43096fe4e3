// The welcome page's figure: attention pooling over made-up pulse readings, as in chapter 2.
const HOURS = [0.5, 2, 2.6, 5.5, 8, 10.5, 11.6, 12.4, 13, 13.9, 15, 16.4, 19.5, 21, 23.4];
const PULSE = [74, 78, 71, 76, 72, 83, 90, 104, 97, 108, 99, 86, 79, 73, 77];

function attentionAt(query, width) {
  const scores = HOURS.map(key => -0.5 * ((query - key) / width) ** 2);
  const raised = scores.map(score => Math.exp(score - Math.max(...scores)));
  const total = raised.reduce((a, b) => a + b);
  const weights = raised.map(one => one / total);
  return {weights, pulse: weights.reduce((sum, weight, i) => sum + weight * PULSE[i], 0)};
}

function drawWelcome() {
  const box = document.getElementById('welcome-figure');
  const [query, width] = [...box.querySelectorAll('input')].map(input => {
    input.nextElementSibling.textContent = input.value;
    return input.valueAsNumber;
  });
  const wide = box.clientWidth;
  const x = hour => 40 + (wide - 70) * hour / 24, y = pulse => 205 - 4 * (pulse - 65);
  const {weights, pulse} = attentionAt(query, width);
  const curve = Array.from({length: 241}, (_, i) => `${x(i / 10)},${y(attentionAt(i / 10, width).pulse)}`);
  box.querySelector('svg').innerHTML = [
    ...[0, 6, 12, 18, 24].map(hour => `<text x="${x(hour)}" y="228" text-anchor="middle">${hour} h</text>`),
    ...[70, 90, 110].map(level => `<text x="28" y="${y(level) + 5}" text-anchor="end">${level}</text>`),
    `<path class="axis" d="M${x(0)},10V208H${x(24)}"/><polyline points="${curve.join(' ')}"/>`,
    ...weights.map((weight, i) =>
      `<line x1="${x(HOURS[i])}" y1="${y(PULSE[i])}" x2="${x(query)}" y2="${y(pulse)}" stroke-width="${8 * weight}"/>` +
      `<circle cx="${x(HOURS[i])}" cy="${y(PULSE[i])}" r="${Math.sqrt(9 + 220 * weight)}"/>`),
    `<rect x="${x(query) - 6}" y="${y(pulse) - 6}" width="12" height="12"/>`,
  ].join('');
  const largest = Math.max(...weights);
  box.querySelector('.finding').textContent = `At hour ${query}, attention reads the pulse as ${pulse.toFixed(0)}. ` +
    `It trusts the reading at hour ${HOURS[weights.indexOf(largest)]} most, with ${(100 * largest).toFixed(0)} % of the weight.`;
}

document.addEventListener('DOMContentLoaded', () => {
  const box = document.getElementById('welcome-figure');
  if (!box) return;
  box.addEventListener('input', drawWelcome);
  new ResizeObserver(drawWelcome).observe(box);
});
