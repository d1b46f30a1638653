// Pointing at a kernel anywhere lights it up everywhere. A click on a chart scrolls to the kernel's row.
const showing = (kernel) => document.querySelectorAll(`[data-kernels~="${kernel}"]`);
const kernelOf = (element) => element.closest("[data-kernels]")?.dataset.kernels.split(" ")[0];
let chosen;

function choose(kernel) {
  if (kernel === undefined || kernel === chosen) return;
  for (const element of showing(chosen)) element.classList.remove("chosen");
  for (const element of showing(kernel)) element.classList.add("chosen");
  for (const edge of document.querySelectorAll(".lanes .chosen")) edge.parentNode.append(edge); // to lie on top
  chosen = kernel;
}

for (const type of ["mousemove", "focusin"]) addEventListener(type, (event) => choose(kernelOf(event.target)));
addEventListener("click", (event) => {
  if (event.target.matches("aside :is(circle, .buffer)")) {
    document.querySelector(".row.chosen").scrollIntoView({ block: "center" });
  }
});
choose(kernelOf(document.querySelector("[data-costliest]")));
