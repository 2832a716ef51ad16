for (const link of document.querySelectorAll("a[download]")) {
  const plot = new XMLSerializer().serializeToString(link.closest("figure").querySelector("svg"));
  link.href = URL.createObjectURL(new Blob([plot], { type: "image/svg+xml" }));
  link.hidden = false;
}
