// Airflow's frame may not open a tab, and MLflow refuses to be framed. So Airflow's own window opens these links.
for (const link of document.querySelectorAll("a[target]")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    window.top.open(link.href, "_blank", "noopener");
  });
}
