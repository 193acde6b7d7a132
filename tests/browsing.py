"""A headless Chromium that can reach only this machine, and a user at it."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver.common.by import By

from tests.waiting import until

FLAGS = [
    *("headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "no-proxy-server"),
    *("disable-background-networking", "disable-component-update", "disable-dev-shm-usage"),
    "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium(profile):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not both on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in [*FLAGS, f"user-data-dir={profile}"] + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.implicitly_wait(90)
        yield driver


class Visitor:
    def __init__(self, driver, airflow, user, password):
        self.driver, self.airflow = driver, airflow
        self.resize(1400)
        driver.get(airflow)
        self.find("//input[@name='username']").send_keys(user)
        self.find("//input[@name='password']").send_keys(password + "\n")
        self.find("//a[@aria-label='Models']")

    def resize(self, width, height=1000):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def find(self, xpath):
        return self.driver.find_element(By.XPATH, xpath)

    def script(self, code, *arguments):
        return self.driver.execute_script(code, *arguments)

    def texts(self, selector):
        return self.script("return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector)

    def sees(self, text, seconds=120):
        """Wait until the page says this, and return all that it says."""

        def shown():
            try:
                whole = " ".join(self.texts("body")[0].split())
            except (WebDriverException, IndexError):  # The page is being replaced.
                return None
            return whole if text in whole else None

        try:
            return until(shown, seconds)
        except BaseException as error:
            error.add_note(f"The page should say {text!r}, and says {self.texts('body')}")
            raise

    def press(self, text):
        self.find(f"(//a | //button)[normalize-space()='{text}']").click()

    def open(self, name):
        """Open a pipeline's page by itself, which is quicker than in Airflow's frame."""
        self.driver.get(f"{self.airflow}/freshrank/pipeline?dag_id=retrain_{name}")

    def open_in_airflow(self, name=None):
        self.driver.get(f"{self.airflow}/plugin/freshrank")
        self.driver.switch_to.frame(self.find("//iframe"))
        self.find("//h1[.='Models']")
        if name:
            self.press(name)
            self.find(f"//h1[.='{name}']")

    def confirm(self, reason=None):
        if reason:
            self.find("//input[@name='reason']").send_keys(reason)
        self.find("//button[@class='primary']").click()
        self.find("//h2[.='Timeline']")
